"""API keys."""

from collections.abc import Callable, Sequence
from hmac import compare_digest

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rayllm.api.errors import Fault

OPEN_PATHS = {"/health"}
REFUSAL = Fault(
    401,
    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
    code="invalid_api_key",
    headers={"WWW-Authenticate": "Bearer"},
)


class RequireKey:
    """Middleware that refuses a request without a key, before its body is read."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], respond: Callable[[Fault], Response]) -> None:
        self.app = app
        self.keys = [key.encode() for key in keys]
        self.respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app if scope["type"] == "lifespan" or self.admits(scope) else self.respond(REFUSAL)
        await app(scope, receive, send)

    def admits(self, scope: Scope) -> bool:
        if scope["path"].removeprefix(scope.get("root_path", "")) in OPEN_PATHS:
            return True
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        return any(compare_digest(offered, key) for key in self.keys)
