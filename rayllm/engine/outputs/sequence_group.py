"""The sequences that serve one request."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Generic, Protocol, TypeVar

from msgspec.structs import replace

from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.engine.outputs.choice import Choice
from rayllm.engine.request import INTERRUPTED, Delta, Request, SequenceRequest, SequenceUpdate
from rayllm.engine.step import MediaItem, TokenLogprobs

Member = TypeVar("Member")


class Engine(Protocol):
    """An engine core, in this process or another."""

    def add(self, request: SequenceRequest, /) -> None: ...

    def abort(self, sequence_id: int, /) -> None: ...


@dataclass(frozen=True)
class SequenceRegistry:
    """What all groups share."""

    engine: Engine
    tokenizer: Tokenizer | None
    eos_token_ids: tuple[int, ...]
    ids: Iterator[int]
    groups: dict[int, "SequenceGroup[Any]"]  # by the id of each sequence in the engine


def salted(item: MediaItem, salt: str | None) -> MediaItem:
    """The time that the encoder cache saves would tell one client what another has sent."""
    return replace(item, digest=sha256(item.digest + salt.encode()).digest()) if salt else item


class SequenceGroup(ABC, Generic[Member]):
    """Starts and ends a request's sequences. The request is over when it has none."""

    def __init__(self, request: Request, registry: SequenceRegistry) -> None:
        self.request = request
        self.registry = registry
        self.id = next(registry.ids)
        self.members: dict[int, Member] = {}  # by sequence id
        params = request.params
        # A grammar says that it is complete by EOS, so then EOS cannot be ignored.
        eos = () if params.ignore_eos and not request.grammar else registry.eos_token_ids
        self.end_token_ids = [*(params.stop_token_ids or ()), *eos]
        self.media = [salted(item, params.cache_salt) for item in request.media]
        self.cached_tokens: int | None = None
        self.queued_s = self.first_token_ts = 0.0
        self.prompt_logprobs: list[TokenLogprobs] | None = None  # until a delta takes them

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def process(self, update: SequenceUpdate) -> list[Delta]: ...

    def launch(self, member: Member, generated: list[int], **changes: Any) -> None:
        request, sequence_id = self.request, next(self.registry.ids)
        self.members[sequence_id] = member
        self.registry.groups[sequence_id] = self
        prompt = request.prompt_token_ids
        params = replace(request.params, **changes)
        self.registry.engine.add(
            SequenceRequest(
                sequence_id,
                prompt + generated,
                len(prompt),
                params,
                self.end_token_ids,
                self.id,
                request.grammar,
                request.adapter,
                request.offline_batch,
                request.priority,
                self.media,
            )
        )

    def retire(self, sequence_id: int, still_runs: bool) -> Member:
        if still_runs:
            self.registry.engine.abort(sequence_id)
        del self.registry.groups[sequence_id]
        return self.members.pop(sequence_id)

    def abort(self) -> None:
        for sequence_id in list(self.members):
            self.retire(sequence_id, still_runs=True)

    def fail(self, reason: str) -> list[Delta]:
        self.abort()
        return [Delta(self.request.id, 0, "", [], "abort", error=reason)]

    def interrupt(self) -> list[Delta]:
        """Ends it early. Unless its kind has a use for a part, that is a failure."""
        return self.fail(INTERRUPTED)

    def note_prompt(self, update: SequenceUpdate) -> None:
        """Keeps the counts of the first sequence to run: later ones find the prompt cached by their sibling."""
        if self.cached_tokens is None:
            self.cached_tokens = update.cached_tokens
            self.queued_s, self.first_token_ts = update.queued_s, time.monotonic()
        if update.prompt_logprobs is not None:
            self.prompt_logprobs = update.prompt_logprobs

    def take(self, choice: Choice) -> Delta:
        delta = choice.take(self.cached_tokens or 0)
        delta.queued_s, delta.first_token_ts = self.queued_s, self.first_token_ts
        delta.decode_s = time.monotonic() - self.first_token_ts
        delta.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        return delta

    def take_ranked(self, choices: list[Choice]) -> list[Delta]:
        """The first `n` of these finished choices, less any that the client already has."""
        for index, choice in enumerate(choices):
            choice.index = index
        sent = {index for index, progress in enumerate(self.request.resume) if progress.finished}
        return [self.take(choice) for choice in choices[: self.request.params.n] if choice.index not in sent]
