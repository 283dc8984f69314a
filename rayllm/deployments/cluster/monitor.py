"""One actor for each application. It adds up the counts of all ingresses and replicas, and polls Serve for them.

It is detached, so counters outlast any ingress and any redeploy. It also passes on an admin's changes, and
keeps the items that `/v1/responses` stores.
"""

import asyncio
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import ray

from rayllm import __version__
from rayllm.api.item_store import RecentItems
from rayllm.api.metrics import ModelLoad, Snapshot, Totals
from rayllm.deployments import INGRESS
from rayllm.deployments.cluster.control_board import ControlBoard
from rayllm.deployments.cluster.proxy import close_haproxy_folder
from rayllm.deployments.cluster.status import DeploymentStatus, find_shortages, find_url, read_status, serve_details
from rayllm.engine.core import Stats

logger = logging.getLogger("ray.serve")

POLL_S = 1.0
POLL_WHILE_DEPLOYING_S = 0.2
STALE_S = 4.0  # a process that has not reported for this long no longer counts in the load
FORGOTTEN_S = 3600.0
ORPHANED_S = 120.0


@dataclass
class IngressLoad:
    open_calls: int
    open_sequences: int
    max_queued_requests: int
    allowance: int | None  # how many open calls it may have; None before its first grant


@dataclass
class Report:
    """From one process, every second. The loads are by the name of a model's deployment."""

    origin: str
    totals: Totals  # since the process began
    engine: dict[str, Stats] = field(default_factory=dict)
    ingress: dict[str, IngressLoad] = field(default_factory=dict)
    received_at: float = 0.0


@dataclass(frozen=True)
class ModelView:
    """What an ingress needs to know of one model's deployment."""

    status: DeploymentStatus
    num_ingresses: int
    allowance: int


class Reports:
    """The sum of all that was reported. What a process has counted stays when it is gone."""

    def __init__(self) -> None:
        self.totals: Totals = {}
        self.latest: dict[str, Report] = {}

    def add(self, report: Report) -> None:
        report.received_at = time.monotonic()
        earlier = self.latest[report.origin].totals if report.origin in self.latest else {}
        for series, values in report.totals.items():
            zeros = [0.0] * len(values)
            parts = zip(self.totals.get(series, zeros), values, earlier.get(series, zeros), strict=True)
            self.totals[series] = [total + (now - before) for total, now, before in parts]
        self.latest[report.origin] = report

    def within(self, seconds: float) -> list[Report]:
        return [report for report in self.latest.values() if time.monotonic() - report.received_at < seconds]

    def forget_old(self) -> None:
        self.latest = {report.origin: report for report in self.within(FORGOTTEN_S)}

    def ingresses(self, deployment: str) -> list[IngressLoad]:
        return [report.ingress[deployment] for report in self.within(STALE_S) if deployment in report.ingress]

    def grant(self, deployment: str, own: IngressLoad, status: DeploymentStatus) -> ModelView:
        """An ingress may fill an equal share of the room that is left, less what the others were promised."""
        loads = self.ingresses(deployment)
        capacity = status.replicas.get("RUNNING", 0) * status.max_ongoing_requests + own.max_queued_requests
        share = own.open_calls + max(1, (capacity - sum(load.open_calls for load in loads)) // len(loads))
        promised = sum(max(load.allowance or 0, load.open_calls) for load in loads if load is not own)
        # A new ingress does not wait for the others to give some back.
        own.allowance = share if own.allowance is None else min(share, capacity - promised)
        return ModelView(status, len(loads), own.allowance)

    def load(self, deployment: str) -> ModelLoad:
        engines = [report.engine[deployment] for report in self.within(STALE_S) if deployment in report.engine]
        return ModelLoad(sum(load.open_sequences for load in self.ingresses(deployment)), engines)


class Monitor:
    def __init__(self, application: str) -> None:
        close_haproxy_folder()  # the head has a proxy, and perhaps no replica
        self.application = application
        self.reports = Reports()
        self.statuses: dict[str, DeploymentStatus] = {}
        self.shortages: dict[str, str] = {}
        self.boards: dict[str, ControlBoard] = defaultdict(ControlBoard)  # by `ModelSettings.control_key`
        self.items = RecentItems()
        self.is_running = False
        self.poll()
        self.task = asyncio.get_event_loop().create_task(self.watch())

    async def report(self, report: Report) -> dict[str, ModelView]:
        self.reports.add(report)
        known = report.ingress.keys() & self.statuses
        return {name: self.reports.grant(name, report.ingress[name], self.statuses[name]) for name in known}

    async def snapshot(self, report: Report, deployments: dict[str, str]) -> Snapshot:
        """Takes the asker's latest counts, and the deployment of each of its models."""
        self.reports.add(report)
        return Snapshot(self.reports.totals, {model: self.reports.load(name) for model, name in deployments.items()})

    async def control(self, key: str, method: str, *arguments: Any) -> Any:
        """Calls a method of a model's `ControlBoard`. A change is never left half made, even if its caller goes."""
        return await asyncio.shield(getattr(self.boards[key], method)(*arguments))

    async def stored_items(self, method: str, *arguments: Any) -> Any:
        return await getattr(self.items, method)(*arguments)

    async def watch(self) -> None:
        """Ends this actor when its application has been deleted, or Serve has been shut down."""
        exists = True
        while exists:
            await asyncio.sleep(POLL_S if self.is_running else POLL_WHILE_DEPLOYING_S)
            self.reports.forget_old()
            try:
                exists = await asyncio.to_thread(self.poll)
            except Exception as error:  # Replicas serve on while the controller restarts.
                logger.warning("Serve's controller gave no status: %r", error)
                await asyncio.sleep(POLL_S)
                exists = bool(self.reports.within(ORPHANED_S))
        ray.kill(ray.get_runtime_context().current_actor)

    def poll(self) -> bool:
        details = serve_details()
        if (application := details["applications"].get(self.application)) is None:
            return False
        deployments = application["deployments"]
        shortages = find_shortages(self.application, deployments)
        for name in shortages.keys() - self.shortages.keys():
            logger.warning("%s It waits for a node that has room.", shortages[name])
        self.shortages = shortages
        self.statuses = {name: read_status(one, shortages.get(name)) for name, one in deployments.items()}
        was_running, self.is_running = self.is_running, application["status"] == "RUNNING"
        if self.is_running and not was_running and INGRESS in deployments:
            logger.info("rayllm is ready at %s", find_url(details, self.application))
        return True


def monitor_name(application: str) -> str:
    return f"rayllm-{__version__}-monitor-{application}"


def start_monitor(application: str) -> Any:
    """Gives the one that runs, if there is one. It lives on the head node, as Serve's controller does."""
    actor: Any = ray.remote(Monitor)
    options = {"name": monitor_name(application), "get_if_exists": True, "lifetime": "detached"}
    place = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}, "scheduling_strategy": "DEFAULT"}
    return actor.options(**options, **place).remote(application)
