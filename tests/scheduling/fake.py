"""A worker whose model is a hash of all that a position can see through its block tables."""

from collections import deque
from dataclasses import dataclass, field

from rayllm.engine.cache_spec import PROMPT_TAIL, RecurrentState, SlidingWindow, max_lookahead
from rayllm.engine.step import LATE_MASK, NO_ADAPTER, Admission, StepResult, TokenLogprobs

VOCABULARY = 5  # so few that prefixes, loops and stops all happen by chance


def next_token(tokens, context, seed):
    return hash((*tokens, *(context[0] or "").encode(), context[1], seed)) % VOCABULARY


def logprob(tokens, context, token):
    return TokenLogprobs(token, float(next_token(tokens, context, 99)), 1, [], [])


@dataclass
class Slot:
    admission: Admission
    tokens: list
    num_computed_tokens: int
    committed: int
    commit: int
    context: tuple  # what an entry depends on beside the tokens: the adapter, and which rope
    drafts: list = field(default_factory=list)
    sampled_in: int = -1


class FakeMatcher:
    is_open = True

    def prepare(self, generated):
        pass

    def close(self):
        self.is_open = False


class FakeWorker:
    """A page is a dictionary. Like a key, an entry depends on all the tokens up to its own."""

    def __init__(self, capacity, rng):
        self.capacity, self.rng = capacity, rng
        self.device = [{} for _ in range(capacity.device_pages)]
        self.host = [{} for _ in range(capacity.host_pages)]
        self.columns = [{} for _ in range(capacity.max_num_seqs)]
        self.adapters = {NO_ADAPTER: None}
        self.slots, self.results, self.loaded = {}, deque(), set()
        self.collected = 0

    def submit(self, step):
        scheduled = step.num_scheduled_tokens
        assert sum(scheduled) <= self.capacity.max_num_batched_tokens and min(scheduled) > 0
        assert len(set(step.slots)) == len(step.slots)
        for copy in step.copies:
            source, target = (self.host if is_host else self.device for is_host in (copy.from_host, copy.to_host))
            assert source is not target or not set(copy.sources) & set(copy.targets)
            for taken, given in zip(copy.sources, copy.targets, strict=True):
                target[given] = dict(source[taken])
        for slot, digest in step.adapters:
            assert digest in self.loaded and slot < self.capacity.max_loras
            self.adapters[slot] = digest
        for admission in step.admissions:
            assert admission.matcher is None or admission.matcher.is_open
            context = self.adapters[admission.adapter_slot], 0 < self.capacity.rope_switch < len(admission.tokens)
            self.slots[admission.slot] = Slot(
                admission, admission.tokens, *[admission.num_computed_tokens] * 3, context
            )
        for slot, column, page in step.new_pages:
            self.columns[slot][column] = page
        for slot, position in step.commits:
            self.slots[slot].commit = position
        rows = [*zip(map(self.slots.get, step.slots), scheduled, step.drafts, step.proposals, strict=True)]
        for (slot, count, drafts, _), counted in zip(rows, step.num_computed_tokens, strict=True):
            assert counted == slot.num_computed_tokens or counted > slot.num_computed_tokens >= len(
                slot.admission.tokens
            )
            self.write(slot, count, drafts)  # like a layer, every row writes before any reads
        result, starts = StepResult([]), [slot.num_computed_tokens for slot, *_ in rows]
        for row in rows:
            self.read(*row, result)
        if self.capacity.hash_lookahead and not isinstance(self.capacity.groups[0].spec, RecurrentState):
            self.run_head([slot for slot, *_ in rows], starts)
        self.results.append(result)

    def run_head(self, slots, starts):
        """A draft head's entry holds the token after its position."""
        group, size = self.capacity.groups[0], self.capacity.block_size
        for slot, start in zip(slots, starts, strict=True):
            for position in range(start, slot.num_computed_tokens):
                self.pages(slot, group, position)[0]["head", position % size] = slot.tokens[position + 1]
        for slot in slots:
            end = slot.num_computed_tokens
            for position in range(max(end - getattr(group.spec, "window", end), 0), end):
                assert self.pages(slot, group, position)[0]["head", position % size] == slot.tokens[position + 1]

    def pages(self, slot, group, position):
        first = group.first_column + position // self.capacity.block_size % group.max_blocks
        columns = self.columns[slot.admission.slot]
        return [self.device[columns[first + j * group.max_blocks]] for j in range(group.pages_per_block)]

    def write(self, slot, count, drafts):
        assert self.capacity.stages == 1 or slot.sampled_in < self.collected
        assert self.adapters[slot.admission.adapter_slot] == slot.context[0]
        tokens = slot.tokens + slot.drafts[:drafts]
        positions = range(slot.num_computed_tokens, slot.num_computed_tokens + count)
        for group in self.capacity.groups:
            if isinstance(group.spec, RecurrentState):
                self.recur(slot, group, tokens, positions)
                continue
            for position in positions:
                for j, page in enumerate(self.pages(slot, group, position)):
                    page[position % self.capacity.block_size] = group, j, slot.context, tokens[: position + 1]

    def recur(self, slot, group, tokens, positions):
        """The inputs since the state lie in a ring as short as the real one, and one before it for a convolution."""
        ring = group.spec.interval + 1 + max(PROMPT_TAIL, max_lookahead(self.capacity.max_drafts))
        assert slot.committed <= positions.start and slot.commit % group.spec.interval == 0
        for j, page in enumerate(self.pages(slot, group, 0)):
            assert not slot.committed or page["state"] == (j, slot.context, tokens[: slot.committed])
            for position in range(max(slot.committed - 1, 0), positions.start):
                assert page[position % ring] == (slot.context, tokens[: position + 1])
            page.update({position % ring: (slot.context, tokens[: position + 1]) for position in positions})
            page["state"] = j, slot.context, tokens[: slot.commit]
        assert slot.committed <= slot.commit <= positions.stop
        slot.committed = slot.commit

    def see(self, slot, length):
        tokens = (slot.tokens + slot.drafts)[:length]
        for group in self.capacity.groups:
            first = max(length - group.spec.window, 0) if isinstance(group.spec, SlidingWindow) else 0
            for position in () if isinstance(group.spec, RecurrentState) else range(first, length):
                for j, page in enumerate(self.pages(slot, group, position)):
                    assert page[position % self.capacity.block_size] == (group, j, slot.context, tokens[: position + 1])
        return tokens, slot.context

    def read(self, slot, count, drafts, proposals, result):
        admission = slot.admission
        start = slot.num_computed_tokens
        end = slot.num_computed_tokens + count
        params, slot.num_computed_tokens = admission.params, end
        if params.prompt_logprobs is not None:
            positions = range(start + 1, min(end + 1, admission.prompt_length))
            result.prompt_logprobs[admission.slot] = [logprob(*self.see(slot, n), slot.tokens[n]) for n in positions]
        if end < len(slot.tokens):
            return
        assert end == len(slot.tokens) + drafts
        new = [next_token(*self.see(slot, len(slot.tokens)), params.seed)]
        while len(new) <= drafts and new[-1] == slot.drafts[len(new) - 1]:
            new.append(next_token(*self.see(slot, len(slot.tokens) + len(new)), params.seed))
        if admission.matcher and len(slot.tokens) > admission.prompt_length and self.rng.random() < 0.1:
            result.errors[admission.slot] = LATE_MASK
        result.tokens.append([] if admission.slot in result.errors else new)
        slot.tokens = slot.tokens + new
        slot.num_computed_tokens = len(slot.tokens) - 1
        slot.sampled_in = self.collected + len(self.results)
        self.propose(slot, proposals)

    def propose(self, slot, count):
        """Mostly right. A draft model would write to the blocks of these positions."""
        slot.drafts = []
        for _ in range(count):
            tokens = slot.tokens + slot.drafts
            assert all(self.pages(slot, group, len(tokens)) for group in self.capacity.groups)
            assert len(tokens) < self.capacity.max_draft_position
            right = next_token(tokens, slot.context, slot.admission.params.seed)
            slot.drafts.append(right if self.rng.random() < 0.7 else self.rng.randrange(VOCABULARY))

    def collect(self):
        self.collected += 1
        return self.results.popleft()

    def compile_grammar(self, grammar):
        return FakeMatcher()

    def load_adapter(self, adapter):
        self.loaded.add(adapter.digest)

    def drop_adapter(self, digest):
        self.loaded.discard(digest)
