"""The controls that need a sequence's tokens on the host: masks, grammars and logits processors.

They are worked out while the forward pass runs. A mask has a bit for each token, lowest first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from inspect import signature

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.ops.sampling.penalties import mask_tokens
from rayllm.engine.rounding import ceil_div, round_up
from rayllm.engine.sampling.metadata import SamplingMetadata
from rayllm.engine.step import Admission
from rayllm.errors import RequestError

REMEMBERED_GRAMMARS = 256


class Grammars:
    def __init__(self, vocabulary: Callable[[], LLTokenizer]) -> None:
        self.vocabulary = vocabulary
        self.compiled = lru_cache(REMEMBERED_GRAMMARS)(self.compile)

    def compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary(), grammar, log_level=0)
        if matcher.is_error():
            raise RequestError(failure_of(matcher))
        return matcher

    @cached_property
    def threads(self) -> LLExecutor:
        return LLExecutor()

    def fill(self, matchers: list[tuple[LLMatcher, int]], masks: np.ndarray) -> None:
        if matchers:
            fill_next_token_bitmask_par(self.threads, matchers, masks)


def failure_of(matcher: LLMatcher) -> str:
    return f"The grammar cannot be enforced: {matcher.get_error().partition('<state>')[0][:500]}"


class Constraint:
    """Of one stay. `depth` counts the drafts that a draw takes as given."""

    def __init__(self, admission: Admission, matcher: LLMatcher | None, vocab_size: int) -> None:
        params = self.params = admission.params
        self.prompt_length = admission.prompt_length
        self.tokens = admission.tokens[: self.prompt_length]
        self.matcher = matcher
        self.end_token_ids = admission.end_token_ids
        self.allowed = to_mask(params.allowed_token_ids, vocab_size)
        self.bad_words = defaultdict(list)  # by the token before their last
        for word in params.bad_words_token_ids or ():
            if len(word) == 1:
                forbid(self.allowed, word)
            else:
                self.bad_words[word[-2]].append(word)
        self.advance(admission.tokens[self.prompt_length :], [])

    def advance(self, tokens: list[int], drafts: list[int]) -> None:
        self.tokens += tokens
        self.drafts = drafts
        self.failure: tuple[int, str] | None = None  # the first depth that has no valid draw, and why
        if self.matcher:
            self.matcher.consume_tokens(tokens)

    def restrict(self, mask: np.ndarray, depth: int) -> None:
        """Narrows the grammar's mask."""
        if self.matcher and self.matcher.is_error():
            return self.fail(depth, failure_of(self.matcher))
        mask[: len(self.allowed)] &= self.allowed
        if self.bad_words:
            tokens = self.tokens + self.drafts[:depth]
            begun = (word for word in self.bad_words.get(tokens[-1], ()) if tokens[1 - len(word) :] == word[:-1])
            forbid(mask, (word[-1] for word in begun))
        if not mask.any():
            return self.fail(depth, "The request's constraints allow no token at all.")
        if len(self.tokens) + depth - self.prompt_length < self.params.min_tokens:
            longer = mask.copy()
            forbid(longer, self.end_token_ids)
            if longer.any():  # a grammar that is complete must still end
                mask[:] = longer

    def take_draft(self, depth: int) -> bool:
        """Moves the grammar past a draft. False if no draw can follow that draft."""
        draft = self.drafts[depth]
        if self.failure or draft in self.end_token_ids:
            return False
        return not self.matcher or self.matcher.try_consume_tokens([draft]) == 1

    def run_processors(self, logits: Tensor, depth: int) -> None:
        prompt = self.tokens[: self.prompt_length]
        generated = self.tokens[self.prompt_length :]
        try:
            for processor in self.params.logits_processors or ():
                leading = [prompt.copy()] if len(signature(processor).parameters) == 3 else []
                logits.copy_(processor(*leading, generated + self.drafts[:depth], logits))
        except Exception as error:  # the user's code fails only the user's request
            self.fail(depth, f"One of the logits_processors failed: {error!r}")

    def fail(self, depth: int, reason: str) -> None:
        self.failure = min(self.failure or (depth, reason), (depth, reason))


class Constraints:
    def __init__(self, vocab_size: int, grammars: Grammars) -> None:
        self.vocab_size = vocab_size
        self.grammars = grammars
        self.by_slot: dict[int, Constraint] = {}

    def admit(self, admission: Admission) -> None:
        params, grammar = admission.params, admission.grammar
        self.by_slot.pop(admission.slot, None)
        masked = params.allowed_token_ids or params.bad_words_token_ids or params.min_tokens
        if grammar or masked or params.logits_processors:
            matcher = self.grammars.compiled(grammar).deep_copy() if grammar else None
            self.by_slot[admission.slot] = Constraint(admission, matcher, self.vocab_size)

    def of(self, draws: SamplingMetadata) -> dict[int, Constraint]:
        """By row."""
        slots = draws.slots.tolist() if self.by_slot else ()
        return {row: self.by_slot[slot] for row, slot in enumerate(slots) if slot in self.by_slot}

    def apply(self, logits: Tensor, draws: SamplingMetadata, constrained: dict[int, Constraint]) -> None:
        spans = [(constraint, draws.of_row(row)) for row, constraint in constrained.items()]
        for constraint, span in spans:
            for depth in range(span.stop - span.start if constraint.params.logits_processors else 0):
                constraint.run_processors(logits[span.start + depth], depth)
        rows = [draw for _, span in spans for draw in range(span.start, span.stop)]
        masks = self.make_masks([(constraint, span.stop - span.start) for constraint, span in spans])
        mask_tokens(logits, upload(rows, np.int64, logits.device), upload(masks, np.int32, logits.device))

    def make_masks(self, constraints: list[tuple[Constraint, int]]) -> np.ndarray:
        """A mask for each of so many draws of each constraint. The grammars of one depth run in parallel."""
        ends = np.cumsum([count for _, count in constraints]).tolist()
        has_grammar = any(constraint.matcher for constraint, _ in constraints)
        size = self.grammars.vocabulary().vocab_size if has_grammar else self.vocab_size
        masks = np.full((ends[-1], ceil_div(size, 32)), -1, np.int32)
        walking = [(one, end - count, end) for (one, count), end in zip(constraints, ends, strict=True)]
        depth = 0
        while walking:
            self.grammars.fill([(one.matcher, first + depth) for one, first, _ in walking if one.matcher], masks)
            going_on = []
            for constraint, first, end in walking:
                constraint.restrict(masks[first + depth], depth)
                if first + depth + 1 < end and constraint.take_draft(depth):
                    going_on.append((constraint, first, end))
                elif constraint.matcher and depth:
                    constraint.matcher.rollback(depth)
            walking, depth = going_on, depth + 1
        return masks


def to_mask(token_ids: list[int] | None, vocab_size: int) -> np.ndarray:
    """None allows every token."""
    bits = np.zeros(round_up(vocab_size, 32), bool)
    bits[token_ids or slice(vocab_size)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def forbid(mask: np.ndarray, token_ids: Iterable[int]) -> None:
    octets = mask.view(np.uint8)
    for token in token_ids:
        octets[token // 8] &= 0xFF ^ 1 << token % 8
