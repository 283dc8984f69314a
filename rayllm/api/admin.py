"""The routes that change a model, with vLLM's and SGLang's names. To any key but an admin's they do not exist."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.routing import Match
from starlette.types import Scope

from rayllm.api.context import request_context
from rayllm.api.errors import known_as
from rayllm.api.model import Catalog, Model, Models, Target
from rayllm.api.reply import Reply
from rayllm.api.wire import JsonRequest, JsonResponse, JsonRoute
from rayllm.engine.adapters import locate
from rayllm.engine.async_control import PauseMode
from rayllm.engine.params import SamplingParams, Segments
from rayllm.errors import UnknownModelError
from rayllm.validation import require


class AdminRoute(JsonRoute):
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        caller = request_context().caller
        return super().matches(scope) if caller and caller.scope == "admin" else (Match.NONE, {})

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """An option that is ignored leaves its default, which for a pause aborts every request of every model."""
        handle = super().get_route_handler()
        known = [field.alias for field in self.dependant.query_params]
        takes = "a JSON body" if self.body_field else f"only these in its query: {', '.join(known)}"

        async def handle_strictly(request: Request) -> Response:
            for name in request.query_params:
                require(name in known, name, f"is an unknown query parameter. {self.path} takes {takes}")
            if not self.body_field:
                body = await JsonRequest(request.scope, request.receive).body()
                require(body.strip() in (b"", b"{}"), "body", f"must be empty. {self.path} takes {takes}")
            return await handle(request)

        return handle_strictly


router = APIRouter(route_class=AdminRoute, include_in_schema=False)


class AdminBody(BaseModel):
    """A misspelt key would leave a change half made, so here an unknown one is an error."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    model: str | None = None


class WeightsBody(AdminBody):
    model_path: str = Field(min_length=1)
    weight_version: str | None = Field(None, min_length=1, max_length=100)


class UnloadBody(AdminBody):
    lora_name: str = Field(min_length=1, max_length=200)
    lora_int_id: int | None = None  # not used


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1)
    load_inplace: bool = False


def chosen(models: Catalog, name: str | None) -> list[Model]:
    """By default, all."""
    if name is None:
        return [*models.models]
    target = models.find(name)
    require(target.name == target.model.name, "model", "must name a model, not an adapter")
    return [target.model]


def only(models: Catalog, name: str | None) -> Model:
    model, *others = chosen(models, name)
    require(not others, "model", "is needed, since this server has several")
    return model


async def change(models: Catalog, name: str | None, method: str, *arguments: Any) -> None:
    await asyncio.gather(*(models.controls[model.name].change(method, *arguments) for model in chosen(models, name)))


@router.post("/update_weights_from_disk")
async def update_weights(body: WeightsBody, models: Models) -> Response:
    control = models.controls[only(models, body.model).name]
    state = await control.change("update_weights", body.model_path, body.weight_version)
    return JsonResponse({"success": True, "weight_version": state.weights.version})


@router.post("/pause")
async def pause(
    models: Models, model: str | None = None, mode: PauseMode = "abort", clear_cache: bool = False
) -> Response:
    await change(models, model, "pause", mode, clear_cache)
    return JsonResponse({"status": "paused"})


@router.post("/resume")
async def resume(models: Models, model: str | None = None) -> Response:
    await change(models, model, "resume")
    return JsonResponse({"status": "resumed"})


@router.get("/is_paused")
async def is_paused(models: Models, model: str | None = None) -> Response:
    return JsonResponse({"is_paused": any(models.controls[one.name].state.pause_mode for one in chosen(models, model))})


@router.post("/sleep")
async def sleep(
    models: Models, model: str | None = None, level: Annotated[int, Query(ge=1, le=2)] = 1, mode: PauseMode = "wait"
) -> Response:
    await change(models, model, "sleep", level, mode)
    return JsonResponse({"status": "asleep"})


@router.post("/wake_up")
async def wake_up(
    models: Models,
    model: str | None = None,
    tags: Annotated[list[Literal["weights", "kv_cache"]] | None, Query()] = None,
) -> Response:
    await change(models, model, "wake_up", tags)
    return await is_sleeping(models, model)


@router.get("/is_sleeping")
async def is_sleeping(models: Models, model: str | None = None) -> Response:
    return JsonResponse({"is_sleeping": any(models.controls[one.name].state.asleep for one in chosen(models, model))})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(models: Models, model: str | None = None) -> Response:
    await change(models, model, "reset_prefix_cache")
    return JsonResponse({"success": True})


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadBody, models: Models) -> Response:
    model, name = only(models, body.model), body.lora_name
    control = models.controls[model.name]
    is_taken = name in models.names and name not in control.state.adapters
    require(not is_taken, "lora_name", "is taken by the config, or by another model's adapter")
    locate.cache_clear()  # a bucket may have new files under an old path
    target = replace(models.find(model.name), name=name, adapter_path=body.lora_path)
    with known_as(lora_request="lora_path"):
        trial = make_trial(await target.open())
    # Only an engine can tell whether it fits the model, and none should be started or waited for to ask.
    if "RUNNING" in model.replicas() and not (control.state.pause_mode or control.state.asleep):
        await trial.whole()
    await control.change("load_adapter", name, body.lora_path, body.load_inplace)
    return JsonResponse({"success": True, "lora_name": name})


def make_trial(target: Target) -> Reply:
    pools = target.input_processor.checkpoint.pooling
    params = SamplingParams(max_tokens=0, pooling=Segments()) if pools else SamplingParams(max_tokens=1)
    return Reply(target, "adapter-", [[0]], params, stream=False)


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadBody, models: Models) -> Response:
    name = body.lora_name
    require(name not in models.targets, "lora_name", "is in the config, so only a redeploy removes it")
    for model in chosen(models, body.model):
        if name in (control := models.controls[model.name]).state.adapters:
            await control.change("unload_adapter", name)
            return JsonResponse({"success": True, "lora_name": name})
    raise UnknownModelError(f"No adapter {name!r} has been loaded.", "lora_name")
