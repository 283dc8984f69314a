"""What travels between the ingress, a replica and its worker."""

from msgspec import Struct

from rayllm.engine.loop import Stats
from rayllm.engine.request import Delta, Request, SequenceRequest, SequenceUpdate


class Call(Struct):
    """Ingress to replica: the prompts of one HTTP request."""

    requests: list[Request]
    model: str  # whose tokenizer made the prompts
    fingerprint: int | None = None  # of the engine that began the replies, if one did


class Chunk(Struct, array_like=True):
    """Replica to ingress. One without deltas only says that the call was taken."""

    fingerprint: int
    deltas: list[Delta]


class Report(Struct, array_like=True):
    """Worker to replica: after every step, and every second when there is none."""

    updates: list[SequenceUpdate]
    stats: Stats


Command = SequenceRequest | int
"""Replica to worker: a sequence to add, or the id of one to abort."""
