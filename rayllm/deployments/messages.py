"""What travels between the ingress, a replica and its worker."""

from msgspec import Struct

from rayllm.engine.core import Stats
from rayllm.engine.request import Delta, Request, SequenceRequest, SequenceUpdate


class Address(Struct, frozen=True):
    """Where an ingress listens."""

    url: str
    key: bytes


class GenerateCall(Struct):
    """Ingress to replica, through Serve: the prompts of one HTTP request."""

    requests: list[Request]
    model: str  # whose tokenizer made the prompts
    fingerprint: int | None  # of the engine that began the replies, if one did
    address: Address
    inbox: int


class StreamFrame(Struct, array_like=True, gc=False):
    """Replica to ingress. The first has no delta, and only says that the call was taken."""

    inbox: int
    number: int
    fingerprint: int
    delta: Delta | None
    last: bool


class Report(Struct, array_like=True):
    """Worker to replica: after every step, and every second when there is none."""

    updates: list[SequenceUpdate]
    stats: Stats


Command = SequenceRequest | int
"""Replica to worker: a sequence to add, or the id of one to abort."""
