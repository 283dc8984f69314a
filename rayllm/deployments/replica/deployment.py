"""One replica of a model: it turns its worker's tokens into text, and sends that to the ingress."""

import asyncio
import gc
import logging
import os
from hashlib import blake2b

import ray
from msgspec import msgpack

from rayllm.config import EngineConfig
from rayllm.deployments.executor.core_client import EngineCoreClient
from rayllm.deployments.executor.placement import Placement
from rayllm.deployments.executor.worker_actor import WorkerActor
from rayllm.deployments.executor.worker_group import WorkerGroup
from rayllm.deployments.messages import GenerateCall
from rayllm.deployments.replica.reporting import log_throughput, report_to_ingress
from rayllm.deployments.replica.sender import Sender
from rayllm.deployments.settings import ModelSettings
from rayllm.engine.checkpoint import Checkpoint, open_checkpoint
from rayllm.engine.inputs.tokenizer import load_tokenizer
from rayllm.engine.outputs.processor import OutputProcessor
from rayllm.errors import EngineError

logger = logging.getLogger("ray.serve")

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.pt", "*.tensors")
SAMPLED_BYTES = 1 << 16


class ModelReplica:
    worker_class = WorkerActor

    async def __init__(self, settings: ModelSettings, placement: Placement) -> None:  # type: ignore[misc]
        self.settings = settings
        group = ray.util.get_current_placement_group()
        assert group is not None
        workers = WorkerGroup(settings.model, placement, group, self.worker_class)
        starting = asyncio.get_running_loop().run_in_executor(None, EngineCoreClient, workers)
        checkpoint = open_checkpoint(settings.model, placement.engine)
        tokenizer = load_tokenizer(settings.model, placement.engine)
        self.core = await starting
        output_processor = OutputProcessor(self.core, checkpoint, tokenizer)
        self.sender = Sender(output_processor, self.core.flush, fingerprint(checkpoint, placement.engine))
        reporters = [report_to_ingress] if settings.engine.disable_log_stats else [report_to_ingress, log_throughput]
        self.tasks = [asyncio.create_task(report(settings.served_name, self.core.stats)) for report in reporters]
        self.tasks.append(asyncio.create_task(self.live_with_worker()))
        gc.freeze()

    async def live_with_worker(self) -> None:
        """Dies with the worker. It would take Serve three failed health checks to stop sending requests."""
        try:
            await self.core.run(self.sender.deliver)
        except Exception:
            logger.exception("The engine of %s has stopped; this replica exits.", self.settings.served_name)
            ray.kill(ray.get_runtime_context().current_actor)

    async def generate(self, call: GenerateCall) -> None:
        if call.model != self.settings.model or call.fingerprint not in (None, self.sender.fingerprint):
            raise EngineError("The model's weights or settings changed during the request. Send it again.")
        await self.sender.answer(call)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self.core.stats()
        return {"cache_usage": stats.cache_usage, "waiting": stats.waiting}


def fingerprint(checkpoint: Checkpoint, settings: EngineConfig) -> int:
    """Tells apart engines that would continue a reply differently, without reading all of the weights."""
    digest = blake2b(msgpack.encode([checkpoint.config, settings.model_dump(mode="json")]), digest_size=7)
    for path in sorted(path for pattern in WEIGHT_FILES for path in checkpoint.folder.glob(pattern)):
        with path.open("rb") as file:
            for sixteenth in range(16):
                digest.update(os.pread(file.fileno(), SAMPLED_BYTES, path.stat().st_size * sixteenth // 16))
    return int.from_bytes(digest.digest())
