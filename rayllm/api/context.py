"""What is known of the HTTP request that is being served, apart from its body."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rayllm.api.errors import Fault
    from rayllm.api.keys import Caller


@dataclass(slots=True)
class RequestContext:
    headers: dict[bytes, bytes] = field(default_factory=dict)
    arrival: float = field(default_factory=time.monotonic)
    caller: "Caller | None" = None  # if the server has keys
    fault: "Fault | None" = None  # what the client was told, even within a stream that began with 200


current: ContextVar[RequestContext | None] = ContextVar("request", default=None)


def request_context() -> RequestContext:
    """Outside a request, a blank one."""
    return current.get() or RequestContext()
