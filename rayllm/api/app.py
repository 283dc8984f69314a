"""The ASGI application: every dialect's routes, over one catalog of models."""

from collections.abc import Collection, Sequence
from functools import partial

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute

from rayllm import __version__
from rayllm.api import admin, errors, operations, pooling, vllm
from rayllm.api.access import RequireKey, route_path
from rayllm.api.anthropic import messages
from rayllm.api.item_store import RecentItems
from rayllm.api.keys import Keys
from rayllm.api.metrics import Metrics
from rayllm.api.middleware import RecordRequests, SuperviseRequests
from rayllm.api.model import Catalog, Model
from rayllm.api.openai import chat, completions, listing, responses
from rayllm.config import closest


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
    app.state.item_store = RecentItems()
    modules = completions, chat, responses, listing, messages, pooling, vllm, operations, admin
    for module in modules:
        app.include_router(module.router)
    routes = [route for module in modules for route in module.router.routes if isinstance(route, APIRoute)]
    app.add_exception_handler(404, partial(no_route, {route.path for route in routes if route.include_in_schema}))
    for kind in (*errors.EXPECTED, Exception):
        app.add_exception_handler(kind, handle_error)
    # From the innermost out. CORS comes before the key, since a browser asks without one.
    app.add_middleware(SuperviseRequests, catalog=app.state.catalog)
    if keys:
        app.add_middleware(RequireKey, keys=keys, open_paths={"/health", *operations.PAGE_FILES})
    if cors_origins:
        app.add_middleware(CORSMiddleware, allow_origins=cors_origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(RecordRequests, metrics=metrics, paths={route.path for route in routes})
    return app


async def no_route(public: Collection[str], request: Request, error: Exception) -> Response:
    """The usual cause is a base URL with one `/v1` too few or too many."""
    path = route_path(request.scope)[:100]
    near = closest(path, public)
    message = f"There is no route {path}." + (f" Did you mean {near}?" if near else "")
    return await handle_error(request, HTTPException(404, message))


async def handle_error(request: Request, error: Exception) -> Response:
    return errors.error_response(errors.describe(error), request.scope["path"])
