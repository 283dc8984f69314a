"""An ingress's exchange with the monitor: its own counts go out, and the whole server's come back."""

import asyncio
import logging
from collections.abc import Collection
from typing import Any

from ray import serve
from ray.exceptions import RayActorError

from rayllm.api.metrics import Metrics, Snapshot
from rayllm.deployments.cluster.monitor import IngressLoad, Report, start_monitor
from rayllm.deployments.ingress.admission import Admission
from rayllm.errors import EngineError

logger = logging.getLogger("ray.serve")

REPORT_S = 1.0
REPORT_WHILE_STARTING_S = 0.2
TIMEOUT_S = 30.0


class SharedMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.context = serve.get_replica_context()
        self.admissions: dict[str, Admission] = {}  # by deployment
        self.deployments: dict[str, str] = {}  # by model
        self.monitor = start_monitor(self.context.app_name)

    def add_model(self, model: str, deployment: str, admission: Admission) -> None:
        self.deployments[model] = deployment
        self.admissions[deployment] = admission

    def report(self) -> Report:
        loads = {name: self.load(model, self.admissions[name]) for model, name in self.deployments.items()}
        return Report(self.context.replica_id.unique_id, self.totals, ingress=loads)

    def load(self, model: str, admission: Admission) -> IngressLoad:
        allowance = admission.latest.allowance if admission.latest else None
        return IngressLoad(
            admission.open_calls, self.of(model).open_sequences, admission.max_queued_requests, allowance
        )

    async def snapshot(self) -> Snapshot:
        """Only the monitor's figures are shown, so that no counter falls between scrapes of two ingresses."""
        return await self.call("snapshot", self.report(), self.deployments)

    async def exchange(self) -> None:
        try:
            for name, view in (await self.call("report", self.report())).items():
                self.admissions[name].latest = view
        except EngineError as error:
            logger.warning("%s", error)

    async def connect(self) -> None:
        """Returns once the state of every model is known."""
        while not all(admission.latest for admission in self.admissions.values()):
            await self.exchange()
            await asyncio.sleep(0.05)
        self.task = asyncio.create_task(self.keep_reporting())

    async def keep_reporting(self) -> None:
        while True:
            is_starting = any(one.view.status.health == "starting" for one in self.admissions.values())
            await asyncio.sleep(REPORT_WHILE_STARTING_S if is_starting else REPORT_S)
            await self.exchange()

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await asyncio.wait_for(getattr(self.monitor, method).remote(*arguments), TIMEOUT_S)
        except (RayActorError, TimeoutError):
            self.monitor = await asyncio.to_thread(start_monitor, self.context.app_name)
            raise EngineError("The monitor, which adds up the server's figures, does not answer.") from None


class SharedItems:
    """An `ItemStore` for all ingresses."""

    def __init__(self, metrics: SharedMetrics) -> None:
        self.call = metrics.call

    async def put(self, owner: str, items: dict[str, bytes]) -> None:
        await self.call("stored_items", "put", owner, items)

    async def get(self, owner: str, ids: Collection[str], max_bytes: int) -> dict[str, bytes]:
        return await self.call("stored_items", "get", owner, ids, max_bytes)
