"""What the host knows of a sequence, and of its stay on the device."""

import time
from array import array
from dataclasses import dataclass
from hashlib import sha256

from msgspec.structs import replace

from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.engine.scheduling.block_pool import Key
from rayllm.engine.scheduling.draft_length import AdaptiveDraftLength
from rayllm.engine.step import Admission, TokenLogprobs


class Sequence:
    """Holds only what the worker has confirmed, so it outlasts a preemption."""

    def __init__(self, request: SequenceRequest, namespace: str, block_size: int) -> None:
        assert request.params.max_tokens is not None
        self.request = request
        self.id = request.id
        self.tokens = list(request.tokens)
        self.end_token_ids = frozenset(request.end_token_ids)
        self.max_length = request.prompt_length + request.params.max_tokens
        # The last token of a reply is never read. The last of a prompt is, even if no reply is wanted.
        self.positions = max(self.max_length - 1, len(self.tokens))
        self.block_size = block_size
        self.chain = [sha256(namespace.encode()).digest()]  # the root, then the key of each block
        self.cached_tokens: int | None = None  # set by the first admission
        self.arrived = time.monotonic()
        self.queued_s = 0.0
        # None unless the prompt's scores are wanted and have not been handed over.
        self.prompt_logprobs: list[TokenLogprobs] | None = None if request.params.prompt_logprobs is None else []

    def keys(self, start: int, end: int) -> list[Key]:
        """The keys of blocks `start` to `end`, each a hash of its tokens and of the key before it."""
        size = self.block_size
        for index in range(len(self.chain) - 1, end):
            tokens = array("i", self.tokens[index * size : (index + 1) * size])
            self.chain.append(sha256(self.chain[-1] + tokens.tobytes()).digest())
        return self.chain[start + 1 : end + 1]

    def reusable_keys(self) -> list[Key]:
        """A hit stops short of any position whose logits are still needed."""
        positions = len(self.tokens) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)
        return self.keys(0, positions // self.block_size)

    def admission(self, slot: int, num_computed_tokens: int, adapter_slot: int) -> Admission:
        request = self.request
        if self.prompt_logprobs:
            del self.prompt_logprobs[num_computed_tokens:]  # the worker scores every prompt position that it computes
        params = request.params
        if self.prompt_logprobs is None and params.prompt_logprobs is not None:
            params = replace(params, prompt_logprobs=None)
        return Admission(
            slot=slot,
            tokens=self.tokens.copy(),
            prompt_length=request.prompt_length,
            num_computed_tokens=num_computed_tokens,
            params=params,
            end_token_ids=request.end_token_ids,
            matcher=request.matcher,
            adapter_slot=adapter_slot,
        )

    def extend(self, tokens: list[int], scores: list[TokenLogprobs] | None) -> SequenceUpdate:
        """Takes a step's tokens, up to the one that ends the sequence."""
        tokens = tokens[: self.max_length - len(self.tokens)]
        if stopped := not self.end_token_ids.isdisjoint(tokens):
            end = next(index for index, token in enumerate(tokens) if token in self.end_token_ids)
            tokens = tokens[: end + 1]
        self.tokens += tokens
        update = SequenceUpdate(
            self.id,
            tokens,
            "stop" if stopped else "length" if len(self.tokens) >= self.max_length else None,
            self.cached_tokens or 0,
            scores and scores[: len(tokens)],
            self.prompt_logprobs,
            queued_s=self.queued_s,
        )
        self.prompt_logprobs = None
        return update


@dataclass(slots=True)
class RunningSequence:
    """One spell of a sequence in a slot.

    Its counts run ahead: they take every dispatched step as done, and every draft as accepted.
    """

    sequence: Sequence
    slot: int
    adapter_slot: int
    blocks: list[int]
    published: int  # leading blocks that have been offered to the cache
    num_computed_tokens: int  # positions in the cache
    length: int  # tokens in the slot
    draft_length: AdaptiveDraftLength
    drafts: int = 0  # proposed by its last step, for its next
    awaits_tokens: bool = False  # set only where the next step must wait for them
    ended: bool = False
