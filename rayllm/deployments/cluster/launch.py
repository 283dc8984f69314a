"""Deploys a config as `serve run` does, but so that a failure is noticed, and a stop drains."""

import time
from collections.abc import Iterable
from tempfile import NamedTemporaryFile
from typing import Any

import ray
import yaml
from ray import serve
from ray.serve.schema import APIType, ApplicationStatus, ProxyStatus, ServeStatus
from ray.serve.scripts import run

from rayllm.deployments.cluster.status import last_line
from rayllm.deployments.executor.placement import fits, place, shortfall
from rayllm.deployments.settings import MODEL_PREFIX, AppSettings
from rayllm.errors import SetupError


def connect(applications: Iterable[AppSettings], may_grow: bool) -> None:
    """Unless the cluster may grow, a replica that is too large for it is an error now."""
    if not ray.is_initialized():
        ray.init("auto", namespace="serve")
    nodes = [node["Resources"] for node in ray.nodes()]
    for model in (model for application in applications for model in application.models):
        bundles = place(model, "GPU" in ray.cluster_resources()).bundles
        if not may_grow and not fits(bundles, nodes):
            raise SetupError(shortfall(model.served_name, bundles))


def check_nothing_is_replaced(config: dict[str, Any], details: dict[str, Any]) -> None:
    """A config replaces the applications of its names, and deletes those of any earlier config.

    The same application may be taken over, as after a kill of the command.
    """
    own = {application.get("name", "default"): application.get("args") for application in config["applications"]}
    for name, running in details["applications"].items():
        is_touched = name in own or running["source"] == APIType.DECLARATIVE
        is_same = name in own and (running.get("deployed_app_config") or {}).get("args") == own[name]
        if is_touched and not is_same and running["status"] != ApplicationStatus.DELETING:
            raise SetupError(
                f"This Ray already serves the application {name!r}, which would be lost. Use `serve deploy` "
                "to change it or to add to its config, or remove all applications with `serve shutdown`."
            )


def deploy(config: dict[str, Any]) -> list[str]:
    """Gives the names of the applications, which are starting."""
    with NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config, file, sort_keys=False)
        file.flush()
        run.main([file.name, "--non-blocking"], standalone_mode=False)
    return [application.get("name", "default") for application in config["applications"]]


def not_ready(names: list[str]) -> list[str]:
    """What is still starting. Raises the cause once an application has failed."""
    status = status_with(names)
    waiting = ["the proxy"] if status.proxies and ProxyStatus.HEALTHY not in status.proxies.values() else []
    for name in names:
        application = status.applications[name]
        if application.status == ApplicationStatus.DEPLOY_FAILED:
            failed = [one for one in application.deployments.values() if one.status == "DEPLOY_FAILED"]
            cause = last_line(failed[0].message) if failed else application.message
            raise SetupError(f"The application {name!r} failed. {cause}")
        if application.status != ApplicationStatus.RUNNING:
            waiting += [key for key, one in application.deployments.items() if one.status != "HEALTHY"] or [name]
    return waiting


def status_with(names: list[str]) -> ServeStatus:
    """Serve's status, which must still have these applications."""
    status = serve.status()
    if missing := [name for name in names if name not in status.applications]:
        raise SetupError(f"The application {missing[0]!r} was deleted.")
    return status


def delete(names: list[str]) -> None:
    """Waits for the requests that run. A replica that was never placed would take `drain_timeout_s` to go."""
    for name in names:
        serve.delete(name, _blocking=False)  # a blocking one gives up after a minute
    while any(map(is_serving, names)):
        time.sleep(0.25)


def is_serving(application: str) -> bool:
    """Whether it has a replica of anything but a model. Serve's status lists none once it is being deleted."""
    replicas = (name.partition("::")[2] for name in ray.util.list_named_actors())
    return any(one.startswith(f"{application}#") and f"#{MODEL_PREFIX}" not in one for one in replicas)
