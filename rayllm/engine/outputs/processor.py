"""Turns requests into sequences, and the updates of sequences into deltas. It does no I/O."""

from itertools import count
from typing import Any

from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.inputs.tokenizer import Tokenizer, end_of_text_ids
from rayllm.engine.outputs.beam_search import Beams
from rayllm.engine.outputs.parallel_sampling import BestSamples, Samples
from rayllm.engine.outputs.sequence_group import Engine, Family, Roster
from rayllm.engine.request import Delta, Request, SequenceUpdate
from rayllm.errors import RequestError


class Generator:
    def __init__(self, engine: Engine, checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> None:
        self.roster = Roster(engine, tokenizer, end_of_text_ids(checkpoint, tokenizer), count(), {})
        self.requests: dict[str, Family[Any]] = {}  # those that are not over

    def add(self, request: Request) -> None:
        if request.id in self.requests:
            raise RequestError(f"A request with the id {request.id!r} is already running.", "request_id")
        params = request.params
        kind = Beams if params.use_beam_search else BestSamples if params.candidates > params.n else Samples
        family = kind(request, self.roster)
        family.start()
        if family.members:
            self.requests[request.id] = family

    def abort(self, request_id: str) -> None:
        """Ends a request with no further delta. An id that is not known is ignored."""
        if family := self.requests.pop(request_id, None):
            family.abort()

    def process(self, updates: list[SequenceUpdate]) -> list[Delta]:
        deltas = []
        for update in updates:
            family = self.roster.families.get(update.id)
            if family is None:  # it was aborted while the update was on its way
                continue
            if update.error:
                family.abort()
                deltas.append(Delta(family.request.id, 0, "", [], "abort", error=update.error))
            else:
                deltas += family.process(update)
            if not family.members:
                del self.requests[family.request.id]
        return deltas
