"""The controls that need a sequence's tokens on the host: masks, grammars and logits processors.

They are worked out while the forward pass runs. A mask has a bit for each token, lowest first.
"""

from collections import defaultdict
from collections.abc import Iterable
from inspect import signature
from itertools import takewhile

import numpy as np
from torch import Tensor

from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.ops.sampling.penalties import mask_tokens
from rayllm.engine.rounding import ceil_div, round_up
from rayllm.engine.sampling.grammars import GrammarMatcher, Grammars, MaskJob, Masks
from rayllm.engine.sampling.metadata import SamplingMetadata
from rayllm.engine.step import LATE_MASK, Admission


class Constraint:
    """Of one admission. `depth` counts the drafts that a sampled position takes as given."""

    def __init__(self, admission: Admission, vocab_size: int) -> None:
        params = self.params = admission.params
        self.prompt = admission.tokens[: admission.prompt_length]
        self.generated = admission.tokens[admission.prompt_length :]
        self.drafts: list[int] = []
        self.failure: tuple[int, str] | None = None  # the first depth that has no valid token, and why
        self.matcher: GrammarMatcher | None = admission.matcher
        self.end_token_ids = admission.end_token_ids
        self.allowed = to_mask(params.allowed_token_ids, vocab_size)
        self.bad_words = defaultdict(list)  # by the token before their last
        for word in params.bad_words_token_ids or ():
            if len(word) == 1:
                forbid(self.allowed, word)
            else:
                self.bad_words[word[-2]].append(word)
        self.bad_word_length = max(map(len, params.bad_words_token_ids or ()), default=0)

    def advance(self, tokens: list[int], drafts: list[int]) -> None:
        if self.failure and self.failure[0] < len(tokens):  # the steps still in flight are void too
            self.failure = 0, self.failure[1]
            self.matcher = None
        else:
            self.failure = None
        self.generated += tokens
        self.drafts = drafts

    def mask_job(self, count: int) -> MaskJob | None:
        """For so many positions, of which none after an end token matters."""
        drafts = list(takewhile(lambda token: token not in self.end_token_ids, self.drafts[: count - 1]))
        return MaskJob(self.matcher, self.generated, len(self.generated), drafts) if self.matcher else None

    def fill(self, masks: np.ndarray, grammar: Masks | None) -> None:
        """Takes a row of ones for each depth. Those that the drafts cannot reach stay so."""
        if grammar and grammar.error:
            self.fail(len(grammar.bits), grammar.error)
        for depth in range(len(grammar.bits) if grammar else len(masks)):
            if grammar:
                masks[depth] = np.frombuffer(grammar.bits[depth], np.int32, masks.shape[1])  # it may have a spare word
            self.restrict(masks[depth], depth)

    def restrict(self, mask: np.ndarray, depth: int) -> None:
        mask[: len(self.allowed)] &= self.allowed
        if self.bad_words:
            recent = slice(-self.bad_word_length, None)
            tokens = self.prompt[recent] + self.generated[recent] + self.drafts[:depth]
            begun = (word for word in self.bad_words.get(tokens[-1], ()) if tokens[1 - len(word) :] == word[:-1])
            forbid(mask, (word[-1] for word in begun))
        if not mask.any():
            return self.fail(depth, "The request's constraints allow no token at all.")
        if len(self.generated) + depth < self.params.min_tokens:
            longer = mask.copy()
            forbid(longer, self.end_token_ids)
            if longer.any():  # a grammar that is complete must still end
                mask[:] = longer

    def run_processors(self, logits: Tensor, depth: int) -> None:
        try:
            for processor in self.params.logits_processors or ():
                leading = [self.prompt.copy()] if len(signature(processor).parameters) == 3 else []
                logits.copy_(processor(*leading, self.generated + self.drafts[:depth], logits))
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
        params = admission.params
        self.by_slot.pop(admission.slot, None)
        masked = params.allowed_token_ids or params.bad_words_token_ids or params.min_tokens
        if admission.matcher or masked or params.logits_processors:
            self.by_slot[admission.slot] = Constraint(admission, self.vocab_size)

    def of(self, sampling: SamplingMetadata) -> dict[int, Constraint]:
        """By row."""
        slots = sampling.slots.tolist() if self.by_slot else ()
        return {row: self.by_slot[slot] for row, slot in enumerate(slots) if slot in self.by_slot}

    def apply(self, logits: Tensor, sampling: SamplingMetadata, constrained: dict[int, Constraint]) -> None:
        spans = [(constraint, sampling.of_row(row)) for row, constraint in constrained.items()]
        for constraint, span in spans:
            for depth in range(span.stop - span.start if constraint.params.logits_processors else 0):
                constraint.run_processors(logits[span.start + depth], depth)
        rows = [index for _, span in spans for index in range(span.start, span.stop)]
        masks = self.make_masks([(constraint, span.stop - span.start) for constraint, span in spans])
        mask_tokens(logits, upload(rows, np.int64, logits.device), upload(masks, np.int32, logits.device))

    def make_masks(self, constraints: list[tuple[Constraint, int]]) -> np.ndarray:
        """A mask for each of so many positions of each constraint."""
        jobs = [constraint.mask_job(count) for constraint, count in constraints]
        self.grammars.compute([job for job in jobs if job])
        size = self.grammars.vocabulary().vocab_size if any(jobs) else self.vocab_size
        masks = np.full((sum(count for _, count in constraints), ceil_div(size, 32)), -1, np.int32)
        start = 0
        for (constraint, count), job in zip(constraints, jobs, strict=True):
            constraint.fill(masks[start : start + count], (job.masks or Masks([], LATE_MASK)) if job else None)
            start += count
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
