"""API keys."""

from collections.abc import Collection, Sequence
from hmac import compare_digest

from starlette.types import ASGIApp, Receive, Scope, Send

from rayllm.api.errors import Fault, error_response

REFUSAL = Fault(
    401,
    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
    code="invalid_api_key",
    headers={"WWW-Authenticate": "Bearer"},
)


class RequireKey:
    """Middleware that refuses a request without a key, before its body is read."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Collection[str]) -> None:
        self.app = app
        self.keys = [key.encode() for key in keys]
        self.open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app if scope["type"] == "lifespan" or self.admits(scope) else error_response(REFUSAL, scope["path"])
        await app(scope, receive, send)

    def admits(self, scope: Scope) -> bool:
        if (scope["path"].removeprefix(scope.get("root_path", "")) or "/") in self.open_paths:
            return True
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        return any(compare_digest(offered, key) for key in self.keys)
