"""Fills each step with rows under one token budget: first the running sequences, then new ones."""

from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec import Struct

from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.engine.scheduling.blocks import BlockCache
from rayllm.engine.scheduling.sequence import Sequence, Stay
from rayllm.engine.step import Capacity, Step, StepResult


class Totals(Struct):
    """Counts that only grow."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # the prompt tokens that the cache supplied
    generated_tokens: int = 0
    preemptions: int = 0
    steps: int = 0


@dataclass(slots=True)
class Plan:
    """A step, and whose results it will bring."""

    budget: int
    step: Step = field(default_factory=Step)
    sampling: list[Stay] = field(default_factory=list)
    scoring: list[Stay] = field(default_factory=list)


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_caching: bool, totals: Totals) -> None:
        self.capacity = capacity
        self.block_size = capacity.block_size
        self.prefix_caching = prefix_caching
        self.totals = totals
        self.cache = BlockCache(capacity.device_blocks, capacity.host_blocks)
        self.free_slots = list(reversed(range(capacity.slots)))
        # Both are by id, oldest first, and whatever runs is older than whatever waits.
        self.running: dict[int, Stay] = {}
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()

    def add(self, request: SequenceRequest) -> None:
        namespace = repr((request.params.cache_salt, None if self.prefix_caching else request.family))
        self.waiting[request.id] = Sequence(request, namespace, self.block_size)

    def abort(self, sequence_id: int) -> None:
        self.waiting.pop(sequence_id, None)
        if stay := self.running.get(sequence_id):
            self.end(stay)

    def schedule(self) -> Plan | None:
        """Gives the next step, which must then be run; or None if no sequence can advance."""
        plan = Plan(self.capacity.step_tokens)
        for stay in list(self.running.values()):
            if stay.ended or not plan.budget:
                break
            if stay.computed == stay.sequence.positions:  # its last token is in flight
                continue
            if stay.length <= len(stay.blocks) * self.block_size or self.grow(stay, plan.step):
                self.add_row(stay, plan)
        while plan.budget and self.waiting and self.free_slots and (admitted := self.admit(plan.step)):
            self.add_row(admitted, plan)
        self.cache.end_step()
        return plan if plan.step.slots else None

    def confirm(self, plan: Plan, result: StepResult) -> list[SequenceUpdate]:
        """Takes in a step's result. What belongs to a stay that has ended is dropped."""
        for stay in plan.scoring:
            if not stay.ended and stay.sequence.prompt_scores is not None:
                stay.sequence.prompt_scores += result.prompt_logprobs.get(stay.slot, ())
        updates = []
        for stay, token in zip(plan.sampling, result.tokens, strict=True):
            if stay.ended:
                continue
            if stay.slot in result.errors:
                update = SequenceUpdate(stay.sequence.id, [], "abort", error=result.errors[stay.slot])
            else:
                update = stay.sequence.append(token, result.logprobs.get(stay.slot))
            if update.finish_reason:
                self.end(stay)
            self.totals.generated_tokens += len(update.tokens)
            updates.append(update)
        self.totals.steps += 1
        return updates

    def add_row(self, stay: Stay, plan: Plan) -> None:
        width = min(stay.length - stay.computed, plan.budget)
        plan.budget -= width
        plan.step.slots.append(stay.slot)
        plan.step.widths.append(width)
        stay.computed += width
        if stay.computed == stay.length:
            stay.length += 1
            plan.sampling.append(stay)
        if stay.sequence.prompt_scores is not None:
            plan.scoring.append(stay)
        if stay.computed // self.block_size > stay.published:
            self.publish(stay)

    def publish(self, stay: Stay) -> None:
        """Offers the full blocks whose tokens are known. Even a later row of this step may read them."""
        end = min(stay.computed, len(stay.sequence.tokens)) // self.block_size
        for index, key in enumerate(stay.sequence.keys(stay.published, end), stay.published):
            self.cache.device.publish(stay.blocks[index], key)
        stay.published = end

    def grow(self, stay: Stay, step: Step) -> bool:
        """Gives the stay a place for its newest token. The youngest yield, and that may be itself."""
        while not self.cache.device.free:
            self.preempt(next(reversed(self.running.values())))
            if stay.ended:
                return False
        stay.blocks.append(self.cache.allocate(step))
        step.new_blocks.append((stay.slot, len(stay.blocks) - 1, stay.blocks[-1]))
        return True

    def admit(self, step: Step) -> Stay | None:
        """Starts the oldest waiting sequence, if all its tokens fit."""
        sequence = next(iter(self.waiting.values()))
        hits = self.cache.match(sequence.reusable_keys())
        needed = -(-len(sequence.tokens) // self.block_size)
        # Leave each running sequence a block to grow into, or the newcomer would be preempted at once.
        if needed - self.cache.count_held(hits) + len(self.running) > len(self.cache.device.free):
            return None
        blocks = self.cache.claim(hits, step)
        blocks += (self.cache.allocate(step) for _ in range(needed - len(hits)))
        slot, computed = self.free_slots.pop(), len(hits) * self.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(computed, sequence.request.prompt_length)
            self.totals.prompt_tokens += sequence.request.prompt_length
            self.totals.cached_tokens += sequence.cached_tokens
        step.admissions.append(sequence.admission(slot, computed))
        step.new_blocks += ((slot, index, block) for index, block in enumerate(blocks))
        del self.waiting[sequence.id]
        stay = Stay(sequence, slot, blocks, len(hits), computed, len(sequence.tokens))
        self.running[sequence.id] = stay
        return stay

    def preempt(self, stay: Stay) -> None:
        self.end(stay)
        self.waiting[stay.sequence.id] = stay.sequence
        self.waiting.move_to_end(stay.sequence.id, last=False)
        self.totals.preemptions += 1

    def end(self, stay: Stay) -> None:
        """Frees the slot and the blocks at once: steps run in order, so one in flight harms no later use."""
        self.publish(stay)
        self.cache.release(stay.blocks)
        self.free_slots.append(stay.slot)
        del self.running[stay.sequence.id]
        stay.ended = True
