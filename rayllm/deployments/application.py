"""Builds the Serve application: a deployment in front, and one for each model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy
from ray.serve.exceptions import RayServeException

from rayllm.config import DEFAULT_MAX_NUM_SEQS
from rayllm.deployments import INGRESS
from rayllm.deployments.autoscaling import PressurePolicy
from rayllm.deployments.cluster.proxy import CLEAN_HEADERS, QUICK_DRAIN, is_haproxy_mode
from rayllm.deployments.executor.placement import DEFAULT_CPUS, Bundles, has_room, place
from rayllm.deployments.ingress.deployment import Ingress
from rayllm.deployments.ingress.routing import PrefixRouter
from rayllm.deployments.ingress.service import LLMService
from rayllm.deployments.replica.deployment import ModelReplica
from rayllm.deployments.settings import AppSettings, Autoscaling, IngressAutoscaling, ModelSettings
from rayllm.engine.identity import pin_revisions
from rayllm.errors import SetupError

# Nothing in these actors blocks, so Serve need not pass every chunk between three threads.
ONE_EVENT_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
ROUTER: dict[str, Any] = {"request_router_class": PrefixRouter}
COMMON: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},
    "health_check_period_s": 1,  # Serve replaces a dead replica only once a check has found it
    "graceful_shutdown_wait_loop_s": 0.5,
}
HTTP_KEYS = {"api_keys", "api_keys_env", "api_keys_file", "admin_keys_env"}
HTTP_KEYS |= {"allow_anonymous", "share_prefix_cache", "cors_origins"}
SURGE_PERCENT = 25


def build_application(args: dict[str, Any], replica_class: type = ModelReplica) -> serve.Application:
    with reported_plainly():
        env_vars = CLEAN_HEADERS | QUICK_DRAIN if is_haproxy_mode() else {}
        return bind_frontend(INGRESS, Ingress, AppSettings.parse(args), replica_class, env_vars)


def build_service(args: dict[str, Any], replica_class: type = ModelReplica) -> serve.Application:
    settings = AppSettings.parse(args)
    if unused := sorted(settings.model_fields_set & HTTP_KEYS):
        raise SetupError(f"build_llm serves no HTTP, so it does not take {', '.join(unused)}.")
    return bind_frontend("LLM", LLMService, settings, replica_class, {})


@contextmanager
def reported_plainly() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        # Serve reports this kind at once, as it is. Any other it retries, then buries in tracebacks.
        raise RayServeException(str(error)) from None


def bind_frontend(
    name: str, frontend: type, settings: AppSettings, replica_class: type, env_vars: dict[str, str]
) -> serve.Application:
    # This also makes a wrong name fail now, even if no replica starts yet.
    models = [one.model_copy(update={"engine": pin_revisions(one.model, one.engine)}) for one in settings.models]
    scaling, resources = settings.ingress, settings.ingress_resources
    deployment = serve.deployment(
        name=name,
        ray_actor_options={"num_cpus": DEFAULT_CPUS, "resources": resources, "runtime_env": runtime_env(env_vars, {})},
        autoscaling_config=autoscaling_config(scaling, cpu=scaling.target_cpu),
        max_ongoing_requests=1_000_000,  # each model bounds its own queue
        max_surge_percent=100 if may_surge([{"CPU": DEFAULT_CPUS, **resources}]) else 0,
        graceful_shutdown_timeout_s=max(model.drain_timeout_s for model in models),
        **COMMON,
    )
    handles = [bind_model(model, replica_class) for model in models]
    return deployment(frontend).bind(settings.model_copy(update={"models": models}), handles)


def bind_model(model: ModelSettings, replica_class: type) -> serve.Application:
    placement = place(model, cluster_has_gpus=ray.is_initialized() and "GPU" in ray.cluster_resources())
    scaling, surge = model.autoscaling, model.max_surge_percent
    slots = model.engine.max_num_seqs or DEFAULT_MAX_NUM_SEQS[placement.engine.device]
    deployment = serve.deployment(
        name=model.deployment_name,
        ray_actor_options={"num_cpus": DEFAULT_CPUS, "runtime_env": runtime_env({}, model.runtime_env)},
        placement_group_bundles=placement.bundles,
        autoscaling_config=autoscaling_config(
            scaling, cache_usage=scaling.target_cache_usage, waiting=scaling.target_waiting
        ),
        request_router_config=ROUTER,
        max_ongoing_requests=model.max_ongoing_requests or slots,
        max_surge_percent=SURGE_PERCENT * may_surge(placement.bundles) if surge is None else surge,
        graceful_shutdown_timeout_s=model.drain_timeout_s,
        **COMMON,
    )
    return deployment(replica_class).bind(model, placement)


def may_surge(bundles: Bundles) -> bool:
    """With no room for a new replica beside the old, a surge would never end."""
    return not ray.is_initialized() or has_room(bundles)


def runtime_env(defaults: dict[str, str], own: dict[str, Any]) -> dict[str, Any]:
    """Serve drops the application's from a deployment that has one. The builder runs in it, so it is at hand."""
    inherited = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    env_vars = ONE_EVENT_LOOP | defaults | inherited.get("env_vars", {}) | own.get("env_vars", {})
    return inherited | own | {"env_vars": env_vars}


def autoscaling_config(settings: Autoscaling | IngressAutoscaling, **targets: float | None) -> AutoscalingConfig:
    given = settings.model_fields_set | type(settings).__annotations__.keys()
    keys = {name: getattr(settings, name) for name in given & AutoscalingConfig.model_fields.keys()}
    if chosen := {name: target for name, target in targets.items() if target}:
        keys.setdefault("policy", AutoscalingPolicy(policy_function=PressurePolicy, policy_kwargs={"targets": chosen}))
    return AutoscalingConfig(**keys)
