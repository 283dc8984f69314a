"""Refuses a request without a key, before its body is read."""

from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from rayllm.api.context import request_context
from rayllm.api.errors import Fault, error_response
from rayllm.api.keys import Keys

NO_KEY = Fault(
    401,
    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
    code="invalid_api_key",
    headers={"WWW-Authenticate": "Bearer"},
)
OUT_OF_SCOPE = Fault(403, "This API key may read only /metrics and /status.", code="insufficient_scope")
METRICS_PATHS = ("/metrics", "/status")


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Keys, open_paths: Collection[str]) -> None:
        self.app = app
        self.keys = keys
        self.open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fault = None if scope["type"] == "lifespan" else self.check(route_path(scope))
        await (error_response(fault, scope["path"]) if fault else self.app)(scope, receive, send)

    def check(self, path: str) -> Fault | None:
        if path in self.open_paths:
            return None
        context = request_context()
        scheme, _, token = context.headers.get(b"authorization", b"").partition(b" ")
        offered = token.strip() if scheme.lower() == b"bearer" else context.headers.get(b"x-api-key", b"")
        context.caller = self.keys.find(offered) if offered else None
        if context.caller is None:
            return NO_KEY if self.keys.are_required else None
        return OUT_OF_SCOPE if context.caller.scope == "metrics" and path not in METRICS_PATHS else None


def route_path(scope: Scope) -> str:
    """Without the application's route prefix."""
    return scope["path"].removeprefix(scope.get("root_path", "")) or "/"
