"""The deployment in front of the models. It keeps no state of its own, and stays up while a model has no replica."""

import asyncio
import gc
import sys
import time
from math import inf

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from rayllm.api.app import create_app
from rayllm.deployments.cluster.proxy import close_haproxy_folder, is_haproxy_mode
from rayllm.deployments.cluster.status import http_host, serve_details
from rayllm.deployments.ingress.admission import Admission
from rayllm.deployments.ingress.control import RemoteControl
from rayllm.deployments.ingress.pacing import Pacer
from rayllm.deployments.ingress.receiver import Receiver
from rayllm.deployments.ingress.remote_model import Link
from rayllm.deployments.ingress.reporting import SharedItems, SharedMetrics
from rayllm.deployments.settings import AppSettings

SERVE_CHUNKS_PER_SECOND = 1100  # what Ray's Python proxy, or a handle's stream, carries with room to spare


class Frontend:
    """What the HTTP ingress and `build_llm`'s deployment share."""

    async def start(self, settings: AppSettings, handles: list[DeploymentHandle], chunks_per_second: float) -> None:
        keys, metrics = settings.read_keys(), SharedMetrics()
        self.receiver = Receiver(ray.util.get_node_ip_address())
        pacer = Pacer(settings.chunks_per_second or chunks_per_second)
        rank = serve.get_replica_context().rank.rank
        models = []
        for model, handle in zip(settings.models, handles, strict=True):
            name = model.served_name
            admission = Admission(name, model.max_queued_requests)
            metrics.add_model(name, handle.deployment_name, admission)
            generate = handle.options(method_name="generate")
            link = Link(generate, admission, metrics.of(name), self.receiver, pacer, model.queue_timeout_s, rank)
            models.append(await link.model(model))
        await metrics.connect()
        controls = {
            one.name: RemoteControl(own, one.replicas) for one, own in zip(models, settings.models, strict=True)
        }
        await asyncio.gather(*(control.start() for control in controls.values()))
        self.tasks = [self.receiver.task, metrics.task, *(control.task for control in controls.values())]
        self.api = create_app(models, metrics, keys, settings.cors_origins, settings.log_prompts)
        self.api.state.item_store = SharedItems(metrics)
        catalog = self.api.state.catalog
        catalog.aliases, catalog.controls = settings.aliases, controls
        catalog.adapters_dirs = {one.served_name: one.adapters_dir for one in settings.models if one.adapters_dir}
        gc.freeze()  # a full collection over transformers' objects would halt every stream
        gc.set_threshold(10_000)  # Python's 700 spends a tenth of the time on objects that only wait for a chunk
        sys.setswitchinterval(0.001)  # beside a busy thread, the event loop waits this long after each system call
        self.clocks = time.thread_time(), time.monotonic()

    async def check_health(self) -> None:
        for task in self.tasks:
            if task.done():
                task.result()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """How busy the event loop's thread has been since the last call."""
        before, self.clocks = self.clocks, (time.thread_time(), time.monotonic())
        return {"cpu": (self.clocks[0] - before[0]) / (self.clocks[1] - before[1])}


@serve.ingress()
class Ingress(Frontend):
    async def __init__(self, settings: AppSettings, handles: list[DeploymentHandle]) -> None:  # type: ignore[misc]
        settings.check_exposure(http_host(serve_details(), serve.get_replica_context().app_name))
        close_haproxy_folder()
        await self.start(settings, handles, inf if is_haproxy_mode() else SERVE_CHUNKS_PER_SECOND)

    async def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api
