"""What `rayllm serve` puts in front of Serve's own handling of headers."""

import asyncio
from pkgutil import resolve_name

from rayllm.cli.server import choose_proxy


def test_serve_gets_only_headers_that_it_can_decode():
    choose_proxy(config := {"http_options": {}}, {})
    path = config["controller_options"]["runtime_env"]["env_vars"]["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"]
    (middleware,), seen = resolve_name(path)(), []

    async def serve(scope, receive, send):
        seen.extend(value.decode() for _, value in scope["headers"])

    headers = [(b"x-request-id", "café".encode(encoding)) for encoding in ("latin-1", "utf-8")]
    asyncio.run(middleware.cls(serve)({"headers": headers}, None, None))
    assert seen == [r"caf\xe9", "café"]
