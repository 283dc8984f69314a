"""`/v1/models`."""

import time

from fastapi import APIRouter, Response

from rayllm.api.model import Model, Models
from rayllm.api.openai.shapes import Json
from rayllm.api.wire import JsonResponse

STARTED = int(time.time())

router = APIRouter()


@router.get("/v1/models")
async def list_models(models: Models) -> Response:
    return JsonResponse({"object": "list", "data": [card(model) for model in models]})


@router.get("/v1/models/{name:path}")
async def get_model(name: str, models: Models) -> Response:
    return JsonResponse(card(models.find(name)))


def card(model: Model) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "rayllm",
        "max_model_len": model.prompter.checkpoint.max_model_len,
    }
