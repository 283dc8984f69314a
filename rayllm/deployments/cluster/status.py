"""What Serve's controller knows of the application. Asking it wakes no model."""

import asyncio
import logging
from collections import Counter
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ApplicationStatus, ReplicaState

from rayllm.deployments.executor.placement import fits, shortfall

logger = logging.getLogger("ray.serve")

POLL_S = 1.0
POLL_WHILE_STARTING_S = 0.2


class Monitor:
    """Keeps the status of the models' deployments at hand, and logs when the endpoint is ready."""

    def __init__(self, bundles: dict[str, list[dict[str, float]]]) -> None:
        self.bundles = bundles  # of one replica, by deployment
        self.unplaced: dict[str, str] = {}  # by deployment: what its next replica lacks
        self.context = serve.get_replica_context()
        self.deployments: dict[str, dict[str, Any]] = {}  # the fields of Serve's `DeploymentDetails`
        self.task = asyncio.create_task(self.watch())

    async def watch(self) -> None:
        while await self.refresh() != ApplicationStatus.RUNNING:
            await asyncio.sleep(POLL_WHILE_STARTING_S)
        logger.info("rayllm is ready at %s", await asyncio.to_thread(find_url, self.context.app_name))
        while True:
            await asyncio.sleep(POLL_S)
            await self.refresh()

    async def refresh(self) -> ApplicationStatus | None:
        try:
            application = (await asyncio.to_thread(serve_details))["applications"][self.context.app_name]
            self.deployments = application["deployments"]
            await asyncio.to_thread(self.find_unplaced)
        except Exception as error:  # Replicas serve on while the controller restarts.
            logger.warning("Serve's controller gave no status: %r", error)
            return None
        return application["status"]

    def find_unplaced(self) -> None:
        """Serve would let a replica wait for resources for ever, and say little."""
        starting = [name for name in self.bundles if "STARTING" in self.replicas(name)]
        groups = ray.util.placement_group_table().values() if starting else []
        pending = [group["name"] for group in groups if group["state"] == "PENDING"]
        unplaced = {
            name: shortfall(name, self.bundles[name])
            for name in starting
            if any(f"#{name}#" in group for group in pending)
            and not fits(self.bundles[name], ray.available_resources())
        }
        for name in unplaced.keys() - self.unplaced.keys():
            logger.warning("%s It waits for a node that has room.", unplaced[name])
        self.unplaced = unplaced

    def replicas(self, deployment: str) -> dict[str, int]:
        """How many are in each of Serve's states."""
        replicas = self.deployments.get(deployment, {}).get("replicas", ())
        return Counter(ReplicaState(replica["state"]).value for replica in replicas)

    def problem(self, deployment: str) -> str | None:
        """Says why a deployment cannot serve, if it cannot. One that is scaled to zero can."""
        details = self.deployments.get(deployment)
        if details is None:
            return "It is starting."
        if "RUNNING" in self.replicas(deployment):
            return None
        if deployment in self.unplaced:
            return self.unplaced[deployment]
        if details["status"] in ("HEALTHY", "UPSCALING", "DOWNSCALING"):
            return None
        return last_line(details["message"]) or "It is starting."


def serve_details() -> dict[str, Any]:
    """`serve.status` lacks the address, and stalls the streams while it pickles each deployment's router."""
    client = _get_global_client()
    assert client is not None
    return client.get_serve_details()


def find_url(application: str) -> str:
    details = serve_details()
    http = details["http_options"]
    prefix = details["applications"][application]["route_prefix"] or ""
    scheme = "https" if http.get("ssl_certfile") else "http"
    host = f"[{http['host']}]" if ":" in http["host"] else http["host"]
    return f"{scheme}://{host}:{http['port']}{prefix.rstrip('/')}/v1"


def last_line(message: str) -> str:
    """The cause, from a message of Serve's that may hold a traceback."""
    return message.strip().rpartition("\n")[2].removeprefix("rayllm.errors.SetupError: ")
