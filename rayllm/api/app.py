"""The ASGI application: every dialect's routes, over one catalog of models."""

from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Request, Response

from rayllm.api import errors
from rayllm.api.access import RequireKey
from rayllm.api.model import Catalog, Model, Models
from rayllm.api.openai import chat, completions, listing
from rayllm.api.openai.shapes import error_response
from rayllm.api.wire import JsonResponse

router = APIRouter()


def create_app(models: Sequence[Model], api_keys: Sequence[str] = ()) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="rayllm", docs_url=None, redoc_url=None)
    app.state.catalog = Catalog(models)
    for routes in (completions.router, chat.router, listing.router, router):
        app.include_router(routes)
    for kind in (*errors.EXPECTED, Exception):
        app.add_exception_handler(kind, handle_error)
    if api_keys:
        app.add_middleware(RequireKey, keys=api_keys, respond=error_response)
    return app


async def handle_error(request: Request, error: Exception) -> Response:
    return error_response(errors.describe(error))


@router.get("/health")
async def health(models: Models) -> Response:
    """200 once requests can be served. It needs no key, so it does not say what is wrong."""
    if any(model.problem() for model in models):
        return JsonResponse({"status": "unavailable"}, 503)
    return JsonResponse({"status": "ok"})
