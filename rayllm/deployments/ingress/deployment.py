"""The deployment that speaks HTTP. It stays up while a model has no replica."""

import gc
import sys

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from rayllm.api.app import create_app
from rayllm.api.metrics import Metrics
from rayllm.deployments.cluster.status import Monitor
from rayllm.deployments.executor.placement import Placement
from rayllm.deployments.ingress.pacing import Pacer
from rayllm.deployments.ingress.receiver import Receiver
from rayllm.deployments.ingress.remote_model import RemoteModel
from rayllm.deployments.settings import AppSettings
from rayllm.engine.core import Stats


@serve.ingress()
class Ingress:
    def __init__(self, settings: AppSettings, handles: list[DeploymentHandle], placements: list[Placement]) -> None:
        monitor = Monitor({h.deployment_name: p.bundles for h, p in zip(handles, placements, strict=True)})
        metrics = Metrics()
        self.receiver = Receiver(ray.util.get_node_ip_address())
        pacer = Pacer(settings.chunks_per_second)
        self.models = {
            model.served_name: RemoteModel(model, handle, monitor, metrics.of(model.served_name), self.receiver, pacer)
            for model, handle in zip(settings.models, handles, strict=True)
        }
        self.api = create_app(
            list(self.models.values()),
            metrics,
            settings.read_api_keys(),
            settings.cors_origins,
            settings.log_prompts,
        )
        self.api.state.catalog.aliases = settings.aliases
        gc.freeze()  # a full collection over transformers' objects would halt every stream
        gc.set_threshold(10_000)  # Python's 700 spends a tenth of the time on objects that only wait for a chunk
        sys.setswitchinterval(0.001)  # beside a busy thread, the event loop waits this long after each system call

    async def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api

    async def check_health(self) -> None:
        if self.receiver.task.done():
            self.receiver.task.result()

    async def hear(self, model: str, replica: str, stats: Stats) -> None:
        if model in self.models:  # a replica that drains may be of a model that the config has dropped
            self.models[model].metrics.hear(replica, stats)
