"""Fills each step with rows under one token budget: first the running sequences, then new ones."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec import Struct

from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.engine.rounding import ceil_div, round_up
from rayllm.engine.scheduling.block_pool import BlockCache, Pool
from rayllm.engine.scheduling.draft_length import AdaptiveDraftLength
from rayllm.engine.scheduling.sequence import RunningSequence, Sequence
from rayllm.engine.step import NO_ADAPTER, Adapter, Capacity, Step, StepResult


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
    most_proposals: int  # for each row
    step: Step = field(default_factory=Step)
    sampling: list[tuple[RunningSequence, int]] = field(default_factory=list)  # with the number of drafts
    scoring: list[RunningSequence] = field(default_factory=list)


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_caching: bool, totals: Totals) -> None:
        self.capacity = capacity
        self.block_size = capacity.block_size
        self.prefix_caching = prefix_caching
        self.totals = totals
        self.cache = BlockCache(capacity.device_blocks, capacity.host_blocks)
        self.adapters = Pool(capacity.adapter_slots)
        self.free_slots = list(reversed(range(capacity.slots)))
        # Both are by id, oldest first, and whatever runs is older than whatever waits.
        self.running: dict[int, RunningSequence] = {}
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()

    def add(self, request: SequenceRequest) -> None:
        group_id = None if self.prefix_caching else request.group_id
        namespace = repr((request.params.cache_salt, group_id, request.adapter and request.adapter.digest))
        self.waiting[request.id] = Sequence(request, namespace, self.block_size)

    def abort(self, sequence_id: int) -> None:
        self.waiting.pop(sequence_id, None)
        if seq := self.running.get(sequence_id):
            self.end(seq)

    def schedule(self) -> ScheduledStep | None:
        """Gives the next step, which must then be run; or None if no sequence can advance."""
        capacity = self.capacity
        most_rows = ceil_div(len(self.running), capacity.stages)  # a share for each step that the pipeline holds
        crowd = min(len(self.running) + len(self.waiting), capacity.slots)
        cheap_drafts = max(capacity.cheap_tokens // max(crowd, 1) - 1, 0)
        plan = ScheduledStep(self.choose_budget(), min(capacity.drafts, cheap_drafts))
        for seq in list(self.running.values()):
            if seq.ended or not plan.budget or len(plan.step.slots) == most_rows:
                break
            if seq.awaits_tokens or seq.num_computed_tokens == seq.sequence.positions:  # or its last is in flight
                continue
            if seq.length <= len(seq.blocks) * self.block_size or self.make_room(seq, plan.step):
                self.add_row(seq, plan)
        while plan.budget and self.waiting and self.free_slots and (admitted := self.admit(plan.step)):
            self.add_row(admitted, plan)
        self.cache.end_step()
        return plan if plan.step.slots else None

    def choose_budget(self) -> int:
        """In a batch only the end counts, and its longest reply sets the number of steps.

        Started at once, the shorter replies would leave the last steps thin, which costs more for each
        token. So while the next can start later and still end in time, the work is spread over all steps.
        """
        most = self.capacity.step_tokens
        unit = self.capacity.step_unit
        if not (unit and self.running and 0 < len(self.waiting) <= len(self.free_slots)):
            return most
        oldest = next(iter(self.running.values()))
        upcoming = next(iter(self.waiting.values()))
        steps = oldest.sequence.max_length - oldest.length
        if not upcoming.request.offline_batch or steps <= upcoming.max_length - len(upcoming.tokens):
            return most
        tokens = sum(seq.sequence.positions - seq.num_computed_tokens for seq in self.running.values())
        tokens += sum(sequence.positions for sequence in self.waiting.values())
        return min(round_up(max(tokens // steps, len(self.running) + 1), unit), most)

    def confirm(self, plan: ScheduledStep, result: StepResult) -> list[SequenceUpdate]:
        """Takes in a step's result. What belongs to a stay that has ended is dropped."""
        for seq in plan.scoring:
            if not seq.ended and seq.sequence.prompt_logprobs is not None:
                seq.sequence.prompt_logprobs += result.prompt_logprobs.get(seq.slot, ())
        updates = []
        for (seq, drafts), tokens in zip(plan.sampling, result.tokens, strict=True):
            if seq.ended:
                continue
            seq.awaits_tokens = False
            update = seq.sequence.extend(tokens, result.logprobs.get(seq.slot))
            if seq.slot in result.errors and not update.finish_reason:
                update.finish_reason = "abort"
                update.error = result.errors[seq.slot]
            if drafts and tokens:
                self.settle_drafts(seq, drafts, accepted=len(tokens) - 1)
            if update.finish_reason:
                self.end(seq)
            self.totals.generated_tokens += len(update.tokens)
            updates.append(update)
        self.totals.steps += 1
        return updates

    def settle_drafts(self, seq: RunningSequence, drafts: int, accepted: int) -> None:
        seq.num_computed_tokens -= drafts - accepted
        seq.length -= drafts - accepted
        seq.draft_length.learn(drafts, accepted)
        self.totals.draft_tokens += drafts
        self.totals.accepted_tokens += accepted

    def add_row(self, seq: RunningSequence, plan: ScheduledStep) -> None:
        step = plan.step
        width = min(seq.length + seq.drafts - seq.num_computed_tokens, plan.budget)
        plan.budget -= width
        seq.num_computed_tokens += width
        drafts = seq.drafts = 0
        if seq.num_computed_tokens >= seq.length:
            drafts, seq.length = seq.num_computed_tokens - seq.length, seq.num_computed_tokens + 1
            seq.awaits_tokens = self.capacity.stages > 1  # they reach the first stage through the host
            plan.sampling.append((seq, drafts))
            if plan.most_proposals:
                seq.drafts = self.reserve_drafts(seq, plan)
        step.slots.append(seq.slot)
        step.num_scheduled_tokens.append(width)
        step.drafts.append(drafts)
        step.proposals.append(seq.drafts)
        if seq.sequence.prompt_logprobs is not None:
            plan.scoring.append(seq)
        if seq.num_computed_tokens // self.block_size > seq.published:
            self.publish(seq)

    def reserve_drafts(self, seq: RunningSequence, plan: ScheduledStep) -> int:
        """Gives the stay room for the drafts of its next step, from blocks that nobody needs yet."""
        room = min(seq.sequence.positions, self.capacity.draft_positions) - seq.length
        drafts = min(seq.draft_length.take(), plan.most_proposals, room)
        while drafts > 0 and seq.length + drafts > len(seq.blocks) * self.block_size:
            if len(self.cache.device.free) >= len(self.running):
                self.add_block(seq, plan.step)
            else:
                drafts -= 1
        return max(drafts, 0)

    def publish(self, seq: RunningSequence) -> None:
        """Offers the full blocks whose tokens are known. Even a later row of this step may read them."""
        end = min(seq.num_computed_tokens, len(seq.sequence.tokens)) // self.block_size
        for index, key in enumerate(seq.sequence.keys(seq.published, end), seq.published):
            self.cache.device.publish(seq.blocks[index], key)
        seq.published = end

    def make_room(self, seq: RunningSequence, step: Step) -> bool:
        """Gives the stay a place for its newest token. The youngest yield, and that may be itself."""
        while not self.cache.device.free:
            self.preempt(next(reversed(self.running.values())))
            if seq.ended:
                return False
        self.add_block(seq, step)
        return True

    def add_block(self, seq: RunningSequence, step: Step) -> None:
        seq.blocks.append(self.cache.allocate(step))
        step.new_blocks.append((seq.slot, len(seq.blocks) - 1, seq.blocks[-1]))

    def admit(self, step: Step) -> RunningSequence | None:
        """Starts the oldest waiting sequence, if all its tokens fit, and its adapter."""
        sequence = next(iter(self.waiting.values()))
        hits = self.cache.match(sequence.reusable_keys())
        needed = ceil_div(len(sequence.tokens), self.block_size)
        # Leave each running sequence a block to grow into, or the newcomer would be preempted at once.
        if needed - self.cache.count_held(hits) + len(self.running) > len(self.cache.device.free):
            return None
        if (adapter_slot := self.hold_adapter(sequence.request.adapter, step)) is None:
            return None
        blocks = self.cache.claim(hits, step)
        blocks += (self.cache.allocate(step) for _ in range(needed - len(hits)))
        slot, num_computed_tokens = self.free_slots.pop(), len(hits) * self.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(num_computed_tokens, sequence.request.prompt_length)
            sequence.queued_s = time.monotonic() - sequence.arrived
            self.totals.prompt_tokens += sequence.request.prompt_length
            self.totals.cached_tokens += sequence.cached_tokens
        step.admissions.append(sequence.admission(slot, num_computed_tokens, adapter_slot))
        step.new_blocks += ((slot, index, block) for index, block in enumerate(blocks))
        del self.waiting[sequence.id]
        draft_length = AdaptiveDraftLength(self.capacity.drafts, self.capacity.drafts)
        seq = RunningSequence(
            sequence, slot, adapter_slot, blocks, len(hits), num_computed_tokens, len(sequence.tokens), draft_length
        )
        self.running[sequence.id] = seq
        return seq

    def hold_adapter(self, adapter: Adapter | None, step: Step) -> int | None:
        """Gives the adapter's slot on the device, or None while others hold them all."""
        if adapter is None:
            return NO_ADAPTER
        key = adapter.digest.encode()
        if key in self.adapters.by_key:
            return self.adapters.hold(key)
        if not self.adapters.free:
            return None
        slot, _ = self.adapters.allocate()
        self.adapters.publish(slot, key)
        step.adapters.append((slot, adapter.digest))
        return slot

    def preempt(self, seq: RunningSequence) -> None:
        self.end(seq)
        self.requeue(seq.sequence)
        self.totals.preemptions += 1

    def requeue(self, sequence: Sequence) -> None:
        """Has a sequence that ran before wait ahead of the newer ones."""
        self.waiting[sequence.id] = sequence
        self.waiting.move_to_end(sequence.id, last=False)

    def end(self, seq: RunningSequence) -> None:
        """Frees the slot and the blocks at once: steps run in order, so one in flight harms no later use."""
        self.publish(seq)
        self.cache.release(seq.blocks)
        if seq.adapter_slot != NO_ADAPTER:
            self.adapters.release([seq.adapter_slot])
        self.free_slots.append(seq.slot)
        del self.running[seq.sequence.id]
        seq.ended = True
