"""The ASGI application: every dialect's routes, over one catalog of models."""

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware

from rayllm import __version__
from rayllm.api import errors, operations, vllm
from rayllm.api.access import RequireKey
from rayllm.api.anthropic import messages
from rayllm.api.metrics import Metrics
from rayllm.api.model import Catalog, Model
from rayllm.api.openai import chat, completions, listing, responses


def create_app(
    models: Sequence[Model],
    metrics: Metrics,
    api_keys: Sequence[str] = (),
    cors_origins: Sequence[str] = (),
    log_prompts: bool = False,
) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="rayllm", version=__version__, docs_url=None, redoc_url=None)
    app.state.catalog = Catalog(models, log_prompts)
    app.state.metrics = metrics
    for routes in completions, chat, responses, listing, messages, vllm, operations:
        app.include_router(routes.router)
    for kind in (*errors.EXPECTED, Exception):
        app.add_exception_handler(kind, handle_error)
    if api_keys:
        app.add_middleware(RequireKey, keys=api_keys, open_paths={"/health", *operations.PAGE_FILES})
    if cors_origins:  # added last, so that it comes first: a browser asks without the key
        app.add_middleware(CORSMiddleware, allow_origins=cors_origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def handle_error(request: Request, error: Exception) -> Response:
    return errors.error_response(errors.describe(error), request.scope["path"])
