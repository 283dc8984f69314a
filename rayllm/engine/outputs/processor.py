"""Turns requests into sequences, and the updates of sequences into deltas. It does no I/O."""

import logging
from itertools import count
from typing import Any

from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.inputs.tokenizer import Tokenizer, end_of_text_ids
from rayllm.engine.outputs.beam_search import BeamSearch
from rayllm.engine.outputs.parallel_sampling import BestOfSampling, ParallelSampling
from rayllm.engine.outputs.pooling import PoolingGroup
from rayllm.engine.outputs.sequence_group import Engine, SequenceGroup, SequenceRegistry
from rayllm.engine.params import SamplingParams
from rayllm.engine.request import Delta, Request, SequenceUpdate
from rayllm.errors import RequestError

logger = logging.getLogger("rayllm")


def kind_of(params: SamplingParams) -> type[SequenceGroup[Any]]:
    if params.pooling:
        return PoolingGroup
    if params.use_beam_search:
        return BeamSearch
    return BestOfSampling if params.candidates > params.n else ParallelSampling


class OutputProcessor:
    def __init__(self, engine: Engine, checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> None:
        self.registry = SequenceRegistry(engine, tokenizer, end_of_text_ids(checkpoint, tokenizer), count(), {})
        self.requests: dict[str, SequenceGroup[Any]] = {}  # those that are not over

    def add(self, request: Request) -> None:
        if request.id in self.requests:
            raise RequestError(f"A request with the id {request.id!r} is already running.", "request_id")
        group = kind_of(request.params)(request, self.registry)
        group.start()
        if group.members:
            self.requests[request.id] = group

    def abort(self, request_id: str) -> None:
        """Ends a request with no further delta. An id that is not known is ignored."""
        if group := self.requests.pop(request_id, None):
            group.abort()

    def clear(self) -> None:
        """Aborts every sequence, also those of a request that was only half added."""
        self.requests.clear()
        while self.registry.groups:
            self.registry.engine.abort(self.registry.groups.popitem()[0])

    def interrupt(self) -> list[Delta]:
        """Ends every request, and gives their last deltas."""
        groups, self.requests = self.requests, {}
        return [delta for group in groups.values() for delta in group.interrupt()]

    def process(self, updates: list[SequenceUpdate]) -> list[Delta]:
        deltas = []
        for update in updates:
            group = self.registry.groups.get(update.id)
            if group is None:  # it was aborted while the update was on its way
                continue
            try:
                deltas += group.fail(update.error) if update.error else group.process(update)
            except Exception as error:  # it has touched only this request's state, so the others can go on
                logger.exception("Request %s failed", group.request.id)
                deltas += group.fail(f"The reply could not be decoded: {error!r}")
            if not group.members:
                del self.requests[group.request.id]
        return deltas
