"""The routes for operators, and the page. None of them wakes a model."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response

from rayllm import __version__
from rayllm.api.model import Models
from rayllm.api.wire import JsonResponse

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "common", "chat", "images", "status")},
}
PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}

router = APIRouter()


@router.get("/health")
async def health(models: Models) -> Response:
    """200 once requests can be served. It needs no key, so it does not give a failure's cause."""
    states = {model.health() for model in models.models}
    status = "failed" if "failed" in states else "starting" if "starting" in states else "ok"
    return JsonResponse({"status": status}, 200 if status == "ok" else 503)


@router.get("/status")
async def status(request: Request, models: Models) -> Response:
    """Each model's replicas and load, and why it cannot serve if it cannot."""
    snapshot = await request.app.state.metrics.snapshot()
    return JsonResponse(
        {
            "models": [
                {
                    "name": model.name,
                    "health": model.health(),
                    "problem": model.problem(),
                    "replicas": model.replicas(),
                    "engines": snapshot.models[model.name].engines,
                    **snapshot.load(model.name),
                }
                for model in models.models
            ]
        }
    )


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    snapshot = await request.app.state.metrics.snapshot()
    return Response(snapshot.render(), media_type="text/plain; version=0.0.4")


@router.get("/version")
async def version() -> Response:
    return JsonResponse({"version": __version__})


async def page(request: Request) -> Response:
    name, media_type = PAGE_FILES[request.scope["route"].path]
    return Response(files("rayllm.api").joinpath("page", name).read_bytes(), 200, PAGE_HEADERS, media_type)


for path in PAGE_FILES:
    router.add_api_route(path, page, include_in_schema=False)
