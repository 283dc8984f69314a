"""One replica of a model: it turns its engine's tokens into text, and sends that to the ingresses."""

import asyncio
import gc
import logging
from functools import partial
from pathlib import Path
from typing import Any

import ray

from rayllm.deployments.cluster.follower import Follower
from rayllm.deployments.cluster.proxy import close_haproxy_folder
from rayllm.deployments.executor.core_client import EngineCoreClient
from rayllm.deployments.executor.placement import Placement
from rayllm.deployments.executor.worker_actor import WorkerActor
from rayllm.deployments.executor.worker_group import WorkerGroup
from rayllm.deployments.messages import GenerateCall
from rayllm.deployments.replica.control import ReplicaControl
from rayllm.deployments.replica.reporting import log_throughput, report_to_monitor
from rayllm.deployments.replica.sender import Sender
from rayllm.deployments.settings import ModelSettings
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.identity import fingerprint, weight_files
from rayllm.engine.inputs.tokenizer import load_tokenizer
from rayllm.engine.outputs.processor import OutputProcessor
from rayllm.engine.request import Request
from rayllm.errors import EngineError, SetupError

logger = logging.getLogger("ray.serve")


class ModelReplica:
    worker_class = WorkerActor

    async def __init__(self, settings: ModelSettings, placement: Placement) -> None:  # type: ignore[misc]
        close_haproxy_folder()  # Serve starts a proxy on each node that has a replica
        self.settings = settings
        self.version = settings.version
        model, engine = settings.model, placement.engine
        self.checkpoint = checkpoint = open_checkpoint(model, engine)
        files = weight_files(checkpoint, engine) if Path(model).expanduser().is_dir() else None
        group = ray.util.get_current_placement_group()
        assert group is not None
        workers = WorkerGroup(model, placement, group, self.worker_class)
        starting = asyncio.get_running_loop().run_in_executor(None, EngineCoreClient, workers)
        tokenizer = load_tokenizer(model, engine)
        identify = partial(fingerprint, checkpoint, engine, tokenizer.folder if tokenizer else None)
        await asyncio.to_thread(identify)  # hashes what is here already, while the workers start
        self.core = await starting
        if files not in (None, weight_files(checkpoint, engine)):
            raise SetupError(f"The weights in {model} changed while they were loading.")
        output_processor = OutputProcessor(self.core, checkpoint, tokenizer)
        self.sender = Sender(output_processor, self.core.flush, await asyncio.to_thread(identify))
        self.control = ReplicaControl(self.core, self.sender, engine, identify)
        follower = Follower(settings.control_key, self.control.apply)
        await follower.start()
        reporters = [report_to_monitor] if engine.disable_log_stats else [report_to_monitor, log_throughput]
        self.tasks = [asyncio.create_task(report(settings.served_name, self.core.stats)) for report in reporters]
        self.tasks += [follower.task, asyncio.create_task(self.live_with_engine())]
        gc.freeze()

    def __del__(self) -> None:
        """Serve calls this once the replica has drained. The workers' end is then no failure."""
        for task in getattr(self, "tasks", ()):
            task.cancel()

    async def live_with_engine(self) -> None:
        """Dies with the engine. It would take Serve three failed health checks to stop sending requests."""
        try:
            await self.core.run(self.sender.deliver)
        except Exception:
            logger.exception("The engine of %s has stopped; this replica exits.", self.settings.served_name)
            ray.kill(ray.get_runtime_context().current_actor)

    async def generate(self, call: GenerateCall) -> ModelSettings | None:
        """If the call was made for another version of the model, gives this one's settings and runs nothing."""
        if call.fingerprint is None and call.version != self.version:
            return self.settings
        await self.control.admit()
        if call.fingerprint not in (None, self.sender.fingerprint) or not all(map(self.can_run, call.requests)):
            raise EngineError("The model's weights or settings changed during the request. Send it again.")
        await self.sender.answer(call)
        return None

    def can_run(self, request: Request) -> bool:
        fits = len(request.prompt_token_ids) + (request.params.max_tokens or 0) <= self.checkpoint.max_model_len
        if request.media and not self.checkpoint.vision:
            return False
        return fits and (self.settings.engine.enable_lora or not request.adapter)

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {"version": self.version, "fingerprint": self.sender.fingerprint}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self.core.stats()
        return {"cache_usage": stats.cache_usage, "waiting": stats.waiting}
