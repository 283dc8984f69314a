"""`/v1/models`."""

import time

from fastapi import APIRouter, Response

from rayllm.api.body import Json
from rayllm.api.model import Models, Target
from rayllm.api.wire import JsonResponse

STARTED = int(time.time())

router = APIRouter()


@router.get("/v1/models")
async def list_models(models: Models) -> Response:
    cards = [card(models.find(name)) | {"id": name} for name in models.names]
    return JsonResponse({"object": "list", "data": cards})


@router.get("/v1/models/{name:path}")
async def get_model(name: str, models: Models) -> Response:
    target = models.find(name)
    if target.adapters_dir:  # only this tells whether the folder exists
        await target.open()
    return JsonResponse(card(target))


def card(target: Target) -> Json:
    return {
        "id": target.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "rayllm",
        "max_model_len": target.input_processor.checkpoint.max_model_len,
        "task": target.input_processor.checkpoint.task,
        "max_images": images.max_images if (images := target.input_processor.images) else 0,
        "parent": None if target.name == target.model.name else target.model.name,
    }
