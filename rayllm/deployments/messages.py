"""What travels between an ingress, a replica and its engine core."""

from msgspec import Struct

from rayllm.engine.core import Stats
from rayllm.engine.request import Delta, Request, SequenceRequest, SequenceUpdate
from rayllm.sockets import Address


class GenerateCall(Struct):
    """Ingress to replica, through Serve: the prompts of one HTTP request."""

    requests: list[Request]
    version: str  # of the model whose settings made the requests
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


class EngineCoreOutputs(Struct, array_like=True):
    """Engine core to its client, after every step."""

    updates: list[SequenceUpdate]
    stats: Stats


Command = SequenceRequest | int | None
"""Client to engine core: a sequence to add, the id of one to abort, or the marker of a `CallQueue`."""
