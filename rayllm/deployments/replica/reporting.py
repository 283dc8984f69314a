"""A replica tells the ingress and the log how its engine does. To ask a replica would count as traffic."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from rayllm.engine.core import Stats

logger = logging.getLogger("ray.serve")

INGRESS = "Ingress"
REPORT_S = 1.0
LOG_S = 10.0


async def report_to_ingress(model: str, stats: Callable[[], Stats]) -> None:
    context = serve.get_replica_context()
    ingress = await asyncio.to_thread(serve.get_deployment_handle, INGRESS, context.app_name)
    while True:
        with suppress(RayError, RayServeException):  # the ingress is being replaced
            await ingress.hear.remote(model, context.replica_id.unique_id, stats())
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
