"""Ray's proxies, which are set up through environment variables. This imports no Ray."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from rayllm.errors import SetupError

HAPROXY_MODE = "RAY_SERVE_ENABLE_HA_PROXY"
CLEAN_HEADERS = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware"}
# HAProxy sends a refused request to another ingress, so one that stops need not listen for Ray's 30 s.
QUICK_DRAIN = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2"}
HAPROXY = {
    HAPROXY_MODE: "1",
    # It reloads whenever an ingress comes or goes, and by default cuts the streams from before after two minutes.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # A dying ingress still takes requests for a moment. Another can answer any whose reply has not begun.
    "RAY_SERVE_HAPROXY_RETRY_ON": "conn-failure empty-response",
    # While it may splice a request, it misses a hang-up until the reply begins. Ray has no setting for that line.
    "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": "leastconn\n no option splice-request",
    # The mode starts two proxies at once. On a small, busy machine Serve would give up on them after 15 s.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30",
}
DEFAULT_FOLDER = Path("/tmp/haproxy-serve")
SIDE_PORTS = ("RAY_SERVE_HAPROXY_METRICS_PORT", "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT")
FILES = {
    "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": "haproxy.cfg",
    "RAY_SERVE_HAPROXY_SOCKET_PATH": "admin",
    "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": "exporter",
    "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": "metrics",
    "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": "",
    "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": "state",
}


def is_haproxy_mode() -> bool:
    return os.environ.get(HAPROXY_MODE) == "1"


def close_haproxy_folder() -> None:
    """Ray lets any user write to the admin socket, which can take over the traffic. Its folder need not let them in."""
    if is_haproxy_mode() and "RAY_SERVE_HAPROXY_SOCKET_PATH" not in os.environ:
        DEFAULT_FOLDER.mkdir(0o700, exist_ok=True)
        if DEFAULT_FOLDER.lstat().st_uid != os.geteuid():
            raise SetupError(f"{DEFAULT_FOLDER}, which holds HAProxy's admin socket, is another user's. Remove it.")
        DEFAULT_FOLDER.chmod(0o700)


@contextmanager
def private_haproxy() -> Iterator[dict[str, str]]:
    """Ray's fixed ports would be shared with any other server here, and its admin socket with any user."""
    with TemporaryDirectory(prefix="rayllm-") as folder, ExitStack() as stack:
        ports = {name: str(stack.enter_context(reserved_port())) for name in SIDE_PORTS}
        yield HAPROXY | ports | {name: os.path.join(folder, file) for name, file in FILES.items()}


@contextmanager
def reserved_port() -> Iterator[int]:
    """Linux gives it to no other socket, on any interface. A server that sets SO_REUSEADDR can still listen on it."""
    with socket.socket() as holder:
        holder.bind(("", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


class CleanHeaders:
    """Serve decodes `X-Request-ID` and some other headers as UTF-8, and answers 500 if that fails."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "headers" in scope:
            scope["headers"] = [(name, as_utf8(value)) for name, value in scope["headers"]]
        await self.app(scope, receive, send)


def as_utf8(value: bytes) -> bytes:
    return value if value.isascii() else value.decode(errors="backslashreplace").encode()


def middleware() -> list[Middleware]:
    return [Middleware(CleanHeaders)]
