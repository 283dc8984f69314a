"""Fills each step with rows under one token budget: first the running sequences, then new ones."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec import Struct

from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.engine.rounding import ceil_div, round_up
from rayllm.engine.scheduling.block_pool import BlockCache, Pool
from rayllm.engine.scheduling.draft_length import Appetite
from rayllm.engine.scheduling.sequence import Sequence, Stay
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
class Plan:
    """A step, and whose results it will bring."""

    budget: int
    most_proposals: int  # for each row
    step: Step = field(default_factory=Step)
    sampling: list[tuple[Stay, int]] = field(default_factory=list)  # with the number of drafts
    scoring: list[Stay] = field(default_factory=list)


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
        self.running: dict[int, Stay] = {}
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()

    def add(self, request: SequenceRequest) -> None:
        family = None if self.prefix_caching else request.family
        namespace = repr((request.params.cache_salt, family, request.adapter and request.adapter.digest))
        self.waiting[request.id] = Sequence(request, namespace, self.block_size)

    def abort(self, sequence_id: int) -> None:
        self.waiting.pop(sequence_id, None)
        if stay := self.running.get(sequence_id):
            self.end(stay)

    def schedule(self) -> Plan | None:
        """Gives the next step, which must then be run; or None if no sequence can advance."""
        capacity = self.capacity
        most_rows = ceil_div(len(self.running), capacity.stages)  # a share for each step that the pipeline holds
        crowd = min(len(self.running) + len(self.waiting), capacity.slots)
        cheap_drafts = max(capacity.cheap_tokens // max(crowd, 1) - 1, 0)
        plan = Plan(self.choose_budget(), min(capacity.drafts, cheap_drafts))
        for stay in list(self.running.values()):
            if stay.ended or not plan.budget or len(plan.step.slots) == most_rows:
                break
            if stay.awaits_tokens or stay.computed == stay.sequence.positions:  # or its last is in flight
                continue
            if stay.length <= len(stay.blocks) * self.block_size or self.make_room(stay, plan.step):
                self.add_row(stay, plan)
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
        if not upcoming.request.patient or steps <= upcoming.max_length - len(upcoming.tokens):
            return most
        tokens = sum(stay.sequence.positions - stay.computed for stay in self.running.values())
        tokens += sum(sequence.positions for sequence in self.waiting.values())
        return min(round_up(max(tokens // steps, len(self.running) + 1), unit), most)

    def confirm(self, plan: Plan, result: StepResult) -> list[SequenceUpdate]:
        """Takes in a step's result. What belongs to a stay that has ended is dropped."""
        for stay in plan.scoring:
            if not stay.ended and stay.sequence.prompt_scores is not None:
                stay.sequence.prompt_scores += result.prompt_logprobs.get(stay.slot, ())
        updates = []
        for (stay, drafts), tokens in zip(plan.sampling, result.tokens, strict=True):
            if stay.ended:
                continue
            stay.awaits_tokens = False
            update = stay.sequence.extend(tokens, result.logprobs.get(stay.slot))
            if stay.slot in result.errors and not update.finish_reason:
                update.finish_reason = "abort"
                update.error = result.errors[stay.slot]
            if drafts and tokens:
                self.settle_drafts(stay, drafts, accepted=len(tokens) - 1)
            if update.finish_reason:
                self.end(stay)
            self.totals.generated_tokens += len(update.tokens)
            updates.append(update)
        self.totals.steps += 1
        return updates

    def settle_drafts(self, stay: Stay, drafts: int, accepted: int) -> None:
        stay.computed -= drafts - accepted
        stay.length -= drafts - accepted
        stay.appetite.learn(drafts, accepted)
        self.totals.draft_tokens += drafts
        self.totals.accepted_tokens += accepted

    def add_row(self, stay: Stay, plan: Plan) -> None:
        step = plan.step
        width = min(stay.length + stay.drafts - stay.computed, plan.budget)
        plan.budget -= width
        stay.computed += width
        drafts = stay.drafts = 0
        if stay.computed >= stay.length:
            drafts, stay.length = stay.computed - stay.length, stay.computed + 1
            stay.awaits_tokens = self.capacity.stages > 1  # they reach the first stage through the host
            plan.sampling.append((stay, drafts))
            if plan.most_proposals:
                stay.drafts = self.reserve_drafts(stay, plan)
        step.slots.append(stay.slot)
        step.widths.append(width)
        step.drafts.append(drafts)
        step.proposals.append(stay.drafts)
        if stay.sequence.prompt_scores is not None:
            plan.scoring.append(stay)
        if stay.computed // self.block_size > stay.published:
            self.publish(stay)

    def reserve_drafts(self, stay: Stay, plan: Plan) -> int:
        """Gives the stay room for the drafts of its next step, from blocks that nobody needs yet."""
        room = min(stay.sequence.positions, self.capacity.draft_positions) - stay.length
        drafts = min(stay.appetite.take(), plan.most_proposals, room)
        while drafts > 0 and stay.length + drafts > len(stay.blocks) * self.block_size:
            if len(self.cache.device.free) >= len(self.running):
                self.add_block(stay, plan.step)
            else:
                drafts -= 1
        return max(drafts, 0)

    def publish(self, stay: Stay) -> None:
        """Offers the full blocks whose tokens are known. Even a later row of this step may read them."""
        end = min(stay.computed, len(stay.sequence.tokens)) // self.block_size
        for index, key in enumerate(stay.sequence.keys(stay.published, end), stay.published):
            self.cache.device.publish(stay.blocks[index], key)
        stay.published = end

    def make_room(self, stay: Stay, step: Step) -> bool:
        """Gives the stay a place for its newest token. The youngest yield, and that may be itself."""
        while not self.cache.device.free:
            self.preempt(next(reversed(self.running.values())))
            if stay.ended:
                return False
        self.add_block(stay, step)
        return True

    def add_block(self, stay: Stay, step: Step) -> None:
        stay.blocks.append(self.cache.allocate(step))
        step.new_blocks.append((stay.slot, len(stay.blocks) - 1, stay.blocks[-1]))

    def admit(self, step: Step) -> Stay | None:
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
        slot, computed = self.free_slots.pop(), len(hits) * self.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(computed, sequence.request.prompt_length)
            sequence.queued_s = time.monotonic() - sequence.arrived
            self.totals.prompt_tokens += sequence.request.prompt_length
            self.totals.cached_tokens += sequence.cached_tokens
        step.admissions.append(sequence.admission(slot, computed, adapter_slot))
        step.new_blocks += ((slot, index, block) for index, block in enumerate(blocks))
        del self.waiting[sequence.id]
        appetite = Appetite(self.capacity.drafts, self.capacity.drafts)
        stay = Stay(sequence, slot, adapter_slot, blocks, len(hits), computed, len(sequence.tokens), appetite)
        self.running[sequence.id] = stay
        return stay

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

    def preempt(self, stay: Stay) -> None:
        self.end(stay)
        self.waiting[stay.sequence.id] = stay.sequence
        self.waiting.move_to_end(stay.sequence.id, last=False)
        self.totals.preemptions += 1

    def end(self, stay: Stay) -> None:
        """Frees the slot and the blocks at once: steps run in order, so one in flight harms no later use."""
        self.publish(stay)
        self.cache.release(stay.blocks)
        if stay.adapter_slot != NO_ADAPTER:
            self.adapters.release([stay.adapter_slot])
        self.free_slots.append(stay.slot)
        del self.running[stay.sequence.id]
        stay.ended = True
