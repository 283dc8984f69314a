"""A replica tells the monitor and the log how its engine does. To ask a replica would count as traffic."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import ray
from ray import serve
from ray.exceptions import RayActorError

from rayllm.api.metrics import engine_totals
from rayllm.deployments.cluster.monitor import Report, monitor_name
from rayllm.engine.core import Stats

logger = logging.getLogger("ray.serve")

REPORT_S = 1.0
LOG_S = 10.0


async def report_to_monitor(model: str, stats: Callable[[], Stats]) -> None:
    context = serve.get_replica_context()
    while True:
        with suppress(ValueError, RayActorError):  # an ingress is yet to start it, or to start it again
            monitor = await asyncio.to_thread(ray.get_actor, monitor_name(context.app_name))
            while True:
                totals, engine = engine_totals(model, stats()), {context.deployment: stats()}
                await monitor.report.remote(Report(context.replica_id.unique_id, totals, engine))
                await asyncio.sleep(REPORT_S)
        await asyncio.sleep(REPORT_S)


async def log_throughput(model: str, stats: Callable[[], Stats]) -> None:
    while True:
        before, began = stats(), time.monotonic()
        await asyncio.sleep(LOG_S)
        now, seconds = stats(), time.monotonic() - began
        if now.steps > before.steps:
            logger.info(
                "%s: %.0f prompt and %.0f generated tokens/s, %d running, %d waiting, cache %.0f%% full",
                model,
                (now.prompt_tokens - before.prompt_tokens) / seconds,
                (now.generated_tokens - before.generated_tokens) / seconds,
                *(now.running, now.waiting, 100 * now.cache_usage),
            )
