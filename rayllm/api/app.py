"""The ASGI application: every dialect's routes, over one catalog of models."""

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute

from rayllm import __version__
from rayllm.api import admin, errors, operations, pooling, vllm
from rayllm.api.access import RequireKey
from rayllm.api.anthropic import messages
from rayllm.api.keys import Keys
from rayllm.api.metrics import Metrics
from rayllm.api.middleware import RecordRequests, SuperviseRequests
from rayllm.api.model import Catalog, Model
from rayllm.api.openai import chat, completions, listing, responses


def create_app(
    models: Sequence[Model],
    metrics: Metrics,
    keys: Keys | None = None,
    cors_origins: Sequence[str] = (),
    log_prompts: bool = False,
) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="rayllm", version=__version__, docs_url=None, redoc_url=None)
    app.state.catalog = Catalog(models, log_prompts)
    app.state.metrics = metrics
    modules = completions, chat, responses, listing, messages, pooling, vllm, operations, admin
    routers = [module.router for module in modules]
    for router in routers:
        app.include_router(router)
    for kind in (*errors.EXPECTED, Exception):
        app.add_exception_handler(kind, handle_error)
    # From the innermost out. CORS comes before the key, since a browser asks without one.
    app.add_middleware(SuperviseRequests, catalog=app.state.catalog)
    if keys:
        app.add_middleware(RequireKey, keys=keys, open_paths={"/health", *operations.PAGE_FILES})
    if cors_origins:
        app.add_middleware(CORSMiddleware, allow_origins=cors_origins, allow_methods=["*"], allow_headers=["*"])
    paths = {route.path for router in routers for route in router.routes if isinstance(route, APIRoute)}
    app.add_middleware(RecordRequests, metrics=metrics, paths=paths)
    return app


async def handle_error(request: Request, error: Exception) -> Response:
    return errors.error_response(errors.describe(error), request.scope["path"])
