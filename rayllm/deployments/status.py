"""What Serve's controller knows of the application. Asking it wakes no model."""

import asyncio
import logging
import time

from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ApplicationStatus, DeploymentStatusOverview

logger = logging.getLogger("ray.serve")

POLL_S = 1.0
POLL_WHILE_STARTING_S = 0.2


class Monitor:
    """Keeps the status of the models' deployments at hand, and logs when the endpoint is ready."""

    def __init__(self) -> None:
        self.context = serve.get_replica_context()
        self.deployments: dict[str, DeploymentStatusOverview] = {}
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
            application = (await asyncio.to_thread(serve.status)).applications[self.context.app_name]
        except Exception as error:  # Replicas serve on while the controller restarts.
            logger.warning("Serve's controller gave no status: %r", error)
            return None
        self.deployments = application.deployments
        return application.status

    def problem(self, deployment: str) -> str | None:
        """Says why a deployment cannot serve, if it cannot. One that is scaled to zero can."""
        status = self.deployments.get(deployment)
        if status is None:
            return "It is starting."
        if "RUNNING" in status.replica_states or status.status in ("HEALTHY", "UPSCALING", "DOWNSCALING"):
            return None
        return last_line(status.message) or "It is starting."


def find_url(application: str) -> str:
    client = _get_global_client()  # Serve has no public way to learn its own address
    assert client is not None
    details = client.get_serve_details()
    http, prefix = details["http_options"], details["applications"][application]["route_prefix"] or ""
    scheme = "https" if http.get("ssl_certfile") else "http"
    host = f"[{http['host']}]" if ":" in http["host"] else http["host"]
    return f"{scheme}://{host}:{http['port']}{prefix.rstrip('/')}/v1"


def wait_for_failure() -> str:
    """Returns the cause once one of the present applications has failed. `serve run` would wait on."""
    names = set(serve.status().applications)
    while True:
        for name, application in serve.status().applications.items():
            if name in names and application.status == ApplicationStatus.DEPLOY_FAILED:
                failed = [one for one in application.deployments.values() if one.status == "DEPLOY_FAILED"]
                cause = last_line(failed[0].message) if failed else application.message
                return f"The application {name!r} failed. {cause}"
        time.sleep(POLL_S)


def last_line(message: str) -> str:
    """The cause, from a message of Serve's that may hold a traceback."""
    return message.strip().rpartition("\n")[2].removeprefix("rayllm.errors.SetupError: ")
