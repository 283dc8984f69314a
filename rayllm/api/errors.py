"""What can go wrong with a request, and how each fault is told over HTTP."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rayllm.api.context import request_context
from rayllm.api.wire import JsonResponse
from rayllm.errors import EngineError, OverloadedError, RequestError, UnknownModelError

logger = logging.getLogger("ray.serve.rayllm")

HANG_UP = 499  # nginx's status
OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
ANTHROPIC_TYPES = OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "api_error"}


@dataclass(frozen=True)
class Fault:
    """An error as a client should hear of it, before a dialect gives it a shape."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)


EXPECTED = (RequestValidationError, RequestError, OverloadedError, EngineError, HTTPException, ClientDisconnect)


@contextmanager
def known_as(**names: str | None) -> Iterator[None]:
    """Within this, an error calls each of these fields by the name that the client knows, if there is one."""
    try:
        yield
    except RequestError as error:
        if not (name := names.get(error.field or "")):
            raise
        raise RequestError(re.sub(f"^{error.field}", name, str(error)), name, error.code) from None


def describe(error: Exception) -> Fault:
    """Also notes the fault in the request's context, since a stream's status is 200 by then."""
    request_context().fault = fault = fault_of(error)
    return fault


def fault_of(error: Exception) -> Fault:
    match error:
        case RequestValidationError():
            return describe_invalid_body(error.errors()[0])
        case UnknownModelError():
            return Fault(404, str(error), error.field, "model_not_found")
        case RequestError():
            return Fault(400, str(error), error.field, error.code)
        case OverloadedError():
            return Fault(429, str(error), code="overloaded", headers={"Retry-After": "1"})
        case EngineError():
            return Fault(503, str(error), code="model_unavailable")
        case HTTPException():
            return Fault(error.status_code, error.detail, headers=dict(error.headers or {}))
        case ClientDisconnect():
            return Fault(HANG_UP, "The client hung up before its body had arrived.")
    logger.error("A request failed", exc_info=error)
    return Fault(500, "The server failed. Its log has the cause.")


def describe_invalid_body(problem: dict[str, Any]) -> Fault:
    path = ".".join(map(str, (part for part in problem["loc"][1:] if not is_union_member(part))))
    if not path:
        return Fault(400, "The body must be a JSON object, sent with `Content-Type: application/json`.")
    return Fault(400, f"{path}: {problem['msg'].removeprefix('Value error, ')}", path)


def is_union_member(part: str | int) -> bool:
    """pydantic puts the type that it tried into the path."""
    return isinstance(part, str) and ("[" in part or part in ("str", "bool") or part[:1].isupper())


def openai_error(fault: Fault) -> dict[str, Any]:
    kind = OPENAI_TYPES.get(fault.status, "invalid_request_error")
    return {"error": {"message": fault.message, "type": kind, "param": fault.param, "code": fault.code}}


def anthropic_error(fault: Fault) -> dict[str, Any]:
    kind = ANTHROPIC_TYPES.get(fault.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": fault.message}}


def error_response(fault: Fault, path: str) -> JsonResponse:
    shape = anthropic_error if "/v1/messages" in path else openai_error
    return JsonResponse(shape(fault), fault.status, fault.headers)
