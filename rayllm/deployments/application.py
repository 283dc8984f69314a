"""Builds the Serve application: one ingress, and one deployment for each model."""

import re
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy
from ray.serve.exceptions import RayServeException

from rayllm.config import DEFAULT_MAX_NUM_SEQS
from rayllm.deployments.executor.placement import DEFAULT_CPUS, Placement, place
from rayllm.deployments.ingress.deployment import Ingress
from rayllm.deployments.ingress.routing import PrefixRouter
from rayllm.deployments.replica.autoscaling import PressurePolicy
from rayllm.deployments.replica.deployment import ModelReplica
from rayllm.deployments.replica.reporting import INGRESS
from rayllm.deployments.settings import AppSettings, Autoscaling, ModelSettings
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.errors import SetupError

# Nothing in these actors blocks, so Serve need not pass every chunk between three threads.
ONE_EVENT_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
ROUTER: dict[str, Any] = {"request_router_class": PrefixRouter}
COMMON: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": DEFAULT_CPUS, "runtime_env": {"env_vars": ONE_EVENT_LOOP}},
    "logging_config": {"enable_access_log": False},
    "health_check_period_s": 1,  # Serve replaces a dead replica only once a check has found it
    "graceful_shutdown_wait_loop_s": 0.5,
}


def build_application(args: dict[str, Any]) -> serve.Application:
    try:
        settings = AppSettings.parse(args)
        has_gpus = ray.is_initialized() and "GPU" in ray.cluster_resources()
        placements = [place(model, has_gpus) for model in settings.models]
        models = [bind_model(*pair) for pair in zip(settings.models, placements, strict=True)]
    except SetupError as error:
        # Serve reports this kind at once, as it is. Any other it retries, then buries in tracebacks.
        raise RayServeException(str(error)) from None
    ingress = serve.deployment(
        name=INGRESS,
        max_ongoing_requests=1_000_000,  # each model bounds its own queue
        graceful_shutdown_timeout_s=max(model.drain_timeout_s for model in settings.models),
        **COMMON | {"ray_actor_options": COMMON["ray_actor_options"] | {"resources": settings.ingress_resources}},
    )
    return ingress(Ingress).bind(settings, models, placements)


def bind_model(model: ModelSettings, placement: Placement) -> serve.Application:
    open_checkpoint(model.model, model.engine)  # a wrong name fails now, even if no replica starts yet
    slots = model.engine.max_num_seqs or DEFAULT_MAX_NUM_SEQS[placement.engine.device]
    deployment = serve.deployment(
        name=deployment_name(model),
        placement_group_bundles=placement.bundles,
        autoscaling_config=autoscaling_config(model.autoscaling),
        request_router_config=ROUTER,
        max_ongoing_requests=model.max_ongoing_requests or slots,
        max_queued_requests=model.max_queued_requests,
        graceful_shutdown_timeout_s=model.drain_timeout_s,
        **COMMON,
    )
    return deployment(ModelReplica).bind(model, placement)


def deployment_name(model: ModelSettings) -> str:
    """Serve puts it in the names of files and actors."""
    return "Model-" + re.sub(r"[^\w.-]", "-", model.served_name).strip("-")[-100:]


def autoscaling_config(settings: Autoscaling) -> AutoscalingConfig:
    given = settings.model_fields_set | {"target_ongoing_requests", "upscale_delay_s"}
    keys = {name: getattr(settings, name) for name in given & AutoscalingConfig.model_fields.keys()}
    targets = {"cache_usage": settings.target_cache_usage, "waiting": settings.target_waiting}
    if chosen := {name: target for name, target in targets.items() if target}:
        keys["policy"] = AutoscalingPolicy(policy_function=PressurePolicy, policy_kwargs={"targets": chosen})
    return AutoscalingConfig(**keys)
