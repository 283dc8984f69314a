"""A worker whose model is a hash of all that a position can see through its block table."""

from collections import deque
from dataclasses import dataclass, field

from rayllm.engine.step import NO_ADAPTER, Admission, StepResult, TokenLogprobs

VOCABULARY = 5  # so few that prefixes, loops and stops all happen by chance


def next_token(tokens, adapter, seed):
    return hash((*tokens, *(adapter or "").encode(), seed)) % VOCABULARY


def score(tokens, adapter, token):
    return TokenLogprobs(token, float(next_token(tokens, adapter, 99)), 1, [], [])


@dataclass
class Slot:
    admission: Admission
    tokens: list
    num_computed_tokens: int
    drafts: list = field(default_factory=list)
    blocks: dict = field(default_factory=dict)
    sampled_in: int = -1


class FakeWorker:
    def __init__(self, capacity, rng):
        self.capacity, self.rng = capacity, rng
        self.device = [[None] * capacity.block_size for _ in range(capacity.device_blocks)]
        self.host = [None] * capacity.host_blocks
        self.adapters = {NO_ADAPTER: None}
        self.slots, self.results, self.loaded = {}, deque(), set()
        self.collected = 0

    def submit(self, step):
        assert sum(step.num_scheduled_tokens) <= self.capacity.step_tokens and min(step.num_scheduled_tokens) > 0
        assert len(set(step.slots)) == len(step.slots)
        for block, target in step.swap_out:
            self.host[target] = self.device[block].copy()
        for source, block in step.swap_in:
            self.device[block] = self.host[source].copy()
        for slot, digest in step.adapters:
            assert digest in self.loaded and slot < self.capacity.adapter_slots
            self.adapters[slot] = digest
        for admission in step.admissions:
            self.slots[admission.slot] = Slot(admission, admission.tokens, admission.num_computed_tokens)
        for slot, index, block in step.new_blocks:
            self.slots[slot].blocks[index] = block
        rows = [
            *zip(map(self.slots.get, step.slots), step.num_scheduled_tokens, step.drafts, step.proposals, strict=True)
        ]
        for slot, width, drafts, _ in rows:  # like a layer, every row writes before any reads
            self.write(slot, width, drafts)
        result = StepResult([])
        for row in rows:
            self.read(*row, result)
        self.results.append(result)

    def write(self, slot, width, drafts):
        assert self.capacity.stages == 1 or slot.sampled_in < self.collected
        tokens = slot.tokens + slot.drafts[:drafts]
        size = self.capacity.block_size
        for position in range(slot.num_computed_tokens, slot.num_computed_tokens + width):
            # Like a key, an entry depends on the adapter and on all the tokens up to its own.
            entry = self.adapters[slot.admission.adapter_slot], tokens[: position + 1]
            self.device[slot.blocks[position // size]][position % size] = entry

    def see(self, slot, length):
        size = self.capacity.block_size
        adapter = self.adapters[slot.admission.adapter_slot]
        entries = [self.device[slot.blocks[position // size]][position % size] for position in range(length)]
        tokens = entries[-1][1]
        assert entries == [(adapter, tokens[: position + 1]) for position in range(length)]
        return tokens, adapter

    def read(self, slot, width, drafts, proposals, result):
        admission = slot.admission
        start = slot.num_computed_tokens
        end = slot.num_computed_tokens + width
        params, slot.num_computed_tokens = admission.params, end
        if params.prompt_logprobs is not None:
            positions = range(start + 1, min(end + 1, admission.prompt_length))
            result.prompt_logprobs[admission.slot] = [score(*self.see(slot, n), slot.tokens[n]) for n in positions]
        if end < len(slot.tokens):
            return
        assert end == len(slot.tokens) + drafts
        new = [next_token(*self.see(slot, len(slot.tokens)), params.seed)]
        while len(new) <= drafts and new[-1] == slot.drafts[len(new) - 1]:
            new.append(next_token(*self.see(slot, len(slot.tokens) + len(new)), params.seed))
        result.tokens.append(new)
        slot.tokens = slot.tokens + new
        slot.num_computed_tokens = len(slot.tokens) - 1
        slot.sampled_in = self.collected + len(self.results)
        self.propose(slot, proposals)

    def propose(self, slot, count):
        """Mostly right. A draft model would write to the blocks of these positions."""
        adapter = self.adapters[slot.admission.adapter_slot]
        slot.drafts = []
        for _ in range(count):
            tokens = slot.tokens + slot.drafts
            assert len(tokens) // self.capacity.block_size in slot.blocks
            assert len(tokens) < self.capacity.draft_positions
            right = next_token(tokens, adapter, slot.admission.params.seed)
            slot.drafts.append(right if self.rng.random() < 0.7 else self.rng.randrange(VOCABULARY))

    def collect(self):
        self.collected += 1
        return self.results.popleft()

    def load_adapter(self, adapter):
        self.loaded.add(adapter.digest)

    def drop_adapter(self, digest):
        self.loaded.discard(digest)
