"""Continuous batching with chunked prefill: fills each step under one token budget, running sequences first."""

import time
from dataclasses import dataclass, field
from itertools import count

from msgspec import Struct

from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.engine.rounding import ceil_div
from rayllm.engine.scheduling.adapter_slots import AdapterSlots
from rayllm.engine.scheduling.draft_length import start_draft_length
from rayllm.engine.scheduling.encoder_budget import EncoderBudget
from rayllm.engine.scheduling.kv_cache import KVCacheManager
from rayllm.engine.scheduling.offline import token_budget
from rayllm.engine.scheduling.sequence import RunningSequence, Sequence
from rayllm.engine.scheduling.waiting import WaitingQueue
from rayllm.engine.step import Capacity, Step, StepResult


class Totals(Struct):
    """Counts that only grow."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # the prompt tokens that the cache supplied
    generated_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    steps: int = 0


@dataclass(slots=True)
class ScheduledStep:
    """A step, and whose results it will bring."""

    budget: int
    max_proposals: int  # for each row
    step: Step = field(default_factory=Step)
    sampling: list[tuple[RunningSequence, int]] = field(default_factory=list)  # with the number of drafts
    with_prompt_logprobs: list[RunningSequence] = field(default_factory=list)
    encoder_budget: EncoderBudget | None = None  # once a row has images


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_caching: bool, totals: Totals) -> None:
        self.capacity = capacity
        self.prefix_caching = prefix_caching
        self.totals = totals
        self.cache = KVCacheManager(capacity)
        self.adapters = AdapterSlots(capacity.max_loras)
        self.free_slots = list(reversed(range(capacity.max_num_seqs)))
        self.arrivals = count()
        self.running: dict[int, RunningSequence] = {}  # by id, sorted by `Sequence.order`
        self.waiting = WaitingQueue()
        self.draft_length = start_draft_length(capacity)  # by how all sequences fare

    def add(self, request: SequenceRequest) -> None:
        group_id = None if self.prefix_caching else request.group_id
        namespace = repr((request.params.cache_salt, group_id, request.adapter and request.adapter.digest))
        sequence = Sequence(
            request, namespace, self.capacity.block_size, next(self.arrivals), self.capacity.hash_lookahead
        )
        if 0 < self.capacity.rope_switch < len(sequence.tokens):
            sequence.switch_rope()
        self.waiting.add(sequence)

    def abort(self, sequence_id: int) -> None:
        self.waiting.remove(sequence_id)
        if seq := self.running.get(sequence_id):
            self.end(seq)

    def schedule(self) -> ScheduledStep | None:
        """Gives the next step, which must then be run; or None if no sequence can advance."""
        capacity = self.capacity
        max_rows = ceil_div(len(self.running), capacity.stages)  # a share for each step that the pipeline holds
        batch_size = min(len(self.running) + len(self.waiting), capacity.max_num_seqs)
        free_drafts = max(capacity.memory_bound_tokens // max(batch_size, 1) - 1, 0)
        budget = token_budget(capacity, self.running.values(), self.waiting)
        scheduled = ScheduledStep(budget, min(capacity.max_drafts, free_drafts))
        step = scheduled.step
        for seq in list(self.running.values()):
            if seq.ended or not scheduled.budget or len(step.slots) == max_rows:
                break
            if not seq.awaits_tokens and seq.num_computed_tokens < seq.max_positions:  # else its last is in flight
                self.add_row(seq, scheduled)
        while scheduled.budget and self.waiting and self.free_slots and (admitted := self.admit(scheduled)):
            self.add_row(admitted, scheduled)
        if step.admissions:
            self.running = dict(sorted(self.running.items(), key=lambda item: item[1].sequence.order))
        if not step.slots:
            return None
        self.cache.end_step(step)
        return scheduled

    def add_row(self, seq: RunningSequence, scheduled: ScheduledStep) -> None:
        step, start = scheduled.step, seq.num_computed_tokens
        end = min(seq.chunk_end if start < seq.chunk_end else seq.num_tokens + seq.drafts, start + scheduled.budget)
        if (media := seq.sequence.request.media) and start < media[-1].end:
            scheduled.encoder_budget = scheduled.encoder_budget or EncoderBudget()
            end = scheduled.encoder_budget.fit(seq, end, self.capacity.bidirectional_images, not step.slots)
            scheduled.budget = max(scheduled.budget, end - start)
            if end == start:
                return
        self.cache.trim(seq)
        while not self.cache.allocate(seq, end, step):
            self.preempt(next(reversed(self.running.values())))  # the last in order, which may be this one
            if seq.ended:
                return
        scheduled.budget -= end - start
        seq.num_computed_tokens = end
        drafts = seq.drafts = 0
        if end >= seq.num_tokens:
            drafts, seq.num_tokens = end - seq.num_tokens, end + 1
            seq.awaits_tokens = self.capacity.stages > 1  # they reach the first stage through the host
            scheduled.sampling.append((seq, drafts))
            if scheduled.max_proposals:
                seq.drafts = self.reserve_drafts(seq, scheduled)
        step.slots.append(seq.slot)
        step.num_computed_tokens.append(start)
        step.num_scheduled_tokens.append(end - start)
        step.drafts.append(drafts)
        step.proposals.append(seq.drafts)
        if seq.sequence.prompt_logprobs is not None:
            scheduled.with_prompt_logprobs.append(seq)
        self.cache.advance(seq, step)

    def reserve_drafts(self, seq: RunningSequence, scheduled: ScheduledStep) -> int:
        """Gives the sequence room for the drafts of its next step, from pages that nobody needs yet."""
        room = min(seq.max_positions, self.capacity.max_draft_position) - seq.num_tokens
        drafts = min(seq.draft_length.next(self.totals.steps), scheduled.max_proposals, room)
        spare = (len(self.running) - 1) * self.cache.growth_pages
        while drafts > 0 and not self.cache.allocate(seq, seq.num_tokens + drafts, scheduled.step, spare):
            drafts -= 1
        return max(drafts, 0)

    def admit(self, scheduled: ScheduledStep) -> RunningSequence | None:
        """Starts the first waiting sequence whose adapter has room, if all its tokens fit."""
        if not (sequence := self.waiting.first(self.adapters.has_room)):
            return None
        step = scheduled.step
        if scheduled.encoder_budget and scheduled.encoder_budget.is_exceeded:
            return None
        if self.capacity.whole_prompts and len(sequence.tokens) > scheduled.budget:
            if step.slots:
                return None
            scheduled.budget = len(sequence.tokens)
        match = self.cache.match(sequence)
        # Leave each running sequence a block to grow into, or the newcomer would be preempted at once.
        if match.pages + len(self.running) * self.cache.growth_pages > self.cache.pool.available:
            return None
        capacity, length = self.capacity, len(sequence.tokens)
        seq = RunningSequence(
            sequence,
            slot=self.free_slots.pop(),
            adapter_slot=self.adapters.hold(sequence.request.adapter, step),
            num_computed_tokens=match.hits * capacity.block_size,
            num_tokens=length,
            max_positions=min(sequence.positions, capacity.rope_switch)
            if length <= capacity.rope_switch
            else sequence.positions,
            draft_length=self.draft_length.for_new_sequence(),
        )
        self.cache.start(seq, match, step)
        step.admissions.append(sequence.admission(seq.slot, seq.num_computed_tokens, seq.adapter_slot))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(seq.num_computed_tokens, sequence.request.prompt_length)
            sequence.queued_s = time.monotonic() - sequence.arrived
            self.totals.prompt_tokens += sequence.request.prompt_length
            self.totals.cached_tokens += sequence.cached_tokens
        self.waiting.remove(sequence.id)
        self.running[sequence.id] = seq
        return seq

    def confirm(self, scheduled: ScheduledStep, result: StepResult) -> list[SequenceUpdate]:
        """Takes in a step's result. What belongs to a run that has ended is dropped."""
        for seq in scheduled.with_prompt_logprobs:
            if not seq.ended and seq.sequence.prompt_logprobs is not None:
                seq.sequence.prompt_logprobs += result.prompt_logprobs.get(seq.slot, ())
        updates = []
        for (seq, drafts), tokens in zip(scheduled.sampling, result.tokens, strict=True):
            if seq.ended:
                continue
            seq.awaits_tokens = False
            update = seq.sequence.extend(tokens, result.logprobs.get(seq.slot))
            if result.pooled:
                update.pooled = result.pooled[seq.slot]
            if seq.slot in result.errors and not update.finish_reason:
                update.finish_reason = "abort"
                update.error = result.errors[seq.slot]
            if drafts and tokens:
                self.settle_drafts(seq, drafts, accepted=len(tokens) - 1)
            if update.finish_reason:
                self.end(seq)
            elif len(seq.sequence.tokens) > seq.max_positions:
                self.end(seq)
                seq.sequence.switch_rope()
                self.waiting.add(seq.sequence)
            self.totals.generated_tokens += len(update.tokens)
            updates.append(update)
        self.totals.steps += 1
        return updates

    def settle_drafts(self, seq: RunningSequence, drafts: int, accepted: int) -> None:
        seq.num_computed_tokens -= drafts - accepted
        seq.num_tokens -= drafts - accepted
        seq.draft_length.update(drafts, accepted)
        self.draft_length.update(drafts, accepted)
        self.totals.draft_tokens += drafts
        self.totals.accepted_tokens += accepted

    def clear_cache(self) -> None:
        """Forgets every block, in both tiers, and every adapter slot. Running sequences will be computed anew."""
        for seq in list(self.running.values()):
            self.end(seq)
            self.waiting.add(seq.sequence)
        self.cache = KVCacheManager(self.capacity)
        self.adapters = AdapterSlots(self.capacity.max_loras)
        self.draft_length = start_draft_length(self.capacity)  # new weights may suit the drafter better

    def preempt(self, seq: RunningSequence) -> None:
        self.end(seq)
        self.waiting.add(seq.sequence)
        self.totals.preemptions += 1

    def end(self, seq: RunningSequence) -> None:
        """Frees the slot and the blocks at once: steps run in order, so one in flight harms no later use."""
        self.cache.free(seq)
        self.adapters.release(seq.adapter_slot)
        self.free_slots.append(seq.slot)
        del self.running[seq.sequence.id]
        seq.ended = True
