"""What Serve's controller knows of an application. Asking it wakes no model."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import ray
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client
from ray.serve.schema import ReplicaState

from rayllm.api.model import Health
from rayllm.deployments.executor.placement import Bundles, has_room, shortfall


@dataclass(frozen=True)
class DeploymentStatus:
    replicas: dict[str, int]  # how many are in each of Serve's states
    max_ongoing_requests: int
    is_updating: bool
    health: Health
    problem: str | None  # why it cannot serve; one that is scaled to zero can


def serve_details() -> dict[str, Any]:
    """The fields of Serve's `ServeInstanceDetails`. The public `serve.status` lacks the address and the limits."""
    client = _get_global_client()
    assert client is not None
    return client.get_serve_details()


def is_serve_running() -> bool:
    return _get_global_client(raise_if_no_controller_running=False) is not None


def read_status(details: dict[str, Any], shortage: str | None) -> DeploymentStatus:
    """Takes the fields of Serve's `DeploymentDetails`."""
    replicas = Counter(ReplicaState(replica["state"]).value for replica in details["replicas"])
    status = details["status"]
    health: Health = "starting"
    if status == "DEPLOY_FAILED" or details["status_trigger"] == "REPLICA_STARTUP_FAILED":
        health = "failed"
    if "RUNNING" in replicas or (status in ("HEALTHY", "UPSCALING", "DOWNSCALING") and not shortage):
        health = "ok"
    problem = None if health == "ok" else shortage or last_line(details["message"]) or "It is starting."
    limit = details["deployment_config"]["max_ongoing_requests"]
    return DeploymentStatus(dict(replicas), limit, status == "UPDATING", health, problem)


def find_shortages(application: str, deployments: dict[str, Any]) -> dict[str, str]:
    """What each deployment's next replica lacks. Serve would let it wait for ever, and say little."""
    starting = [name for name, one in deployments.items() if any(r["state"] == "STARTING" for r in one["replicas"])]
    groups = ray.util.placement_group_table().values() if starting else []
    pending: dict[str, Bundles] = {
        name: list(group["bundles"].values())
        for group in groups
        for name in starting
        if group["state"] == "PENDING" and f"{application}#{name}#" in group["name"]
    }
    return {name: shortfall(name, bundles) for name, bundles in pending.items() if not has_room(bundles)}


def http_host(details: dict[str, Any], application: str) -> str | None:
    """The address on which the application takes HTTP, if it does."""
    if details["proxy_location"] == "Disabled" or details["applications"][application]["route_prefix"] is None:
        return None
    return details["http_options"].get("host", HTTPOptions().host)


def find_url(details: dict[str, Any], application: str) -> str:
    http, host = details["http_options"], http_host(details, application) or "localhost"
    prefix = details["applications"][application]["route_prefix"] or ""
    scheme = "https" if http.get("ssl_certfile") else "http"
    host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{host}:{http.get('port', HTTPOptions().port)}{prefix.rstrip('/')}/v1"


def last_line(message: str) -> str:
    """The cause, from a message of Serve's that may hold a traceback."""
    return re.sub(r"^rayllm\.errors\.\w+: ", "", message.strip().rpartition("\n")[2])
