"""The ingress's end of a model deployment. It carries a reply on when its replica dies."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec import msgpack
from msgspec.structs import replace
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator

from rayllm.api.errors import OverloadedError
from rayllm.api.metrics import ModelMetrics
from rayllm.deployments.messages import Call, Chunk
from rayllm.deployments.settings import ModelSettings
from rayllm.deployments.status import Monitor
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.generation.prompts import Prompter
from rayllm.engine.generation.tokenizer import load_tokenizer
from rayllm.engine.request import Delta, Progress, Request
from rayllm.errors import EngineError

logger = logging.getLogger("ray.serve")

SURVIVED_DEATHS = 3  # a request that itself kills engines must not do so for ever
REQUEUE_S = 0.25

decode = msgpack.Decoder(Chunk).decode


class Ledger:
    """What the client has of each choice, which is all that another replica needs to go on."""

    def __init__(self, requests: list[Request], model: str) -> None:
        self.requests = requests
        self.model = model
        self.fingerprint: int | None = None
        self.progress = {one.id: [Progress([], 0) for _ in range(one.params.n)] for one in requests}

    def record(self, chunk: Chunk) -> None:
        for delta in chunk.deltas:
            self.fingerprint = chunk.fingerprint
            progress = self.progress[delta.request_id][delta.index]
            progress.token_ids += delta.token_ids
            progress.characters += len(delta.text)
            progress.finished = delta.finish_reason is not None

    def remainder(self) -> Call:
        requests = [
            replace(request, resume=self.progress[request.id])
            for request in self.requests
            if not all(progress.finished for progress in self.progress[request.id])
        ]
        return Call(requests, self.model, self.fingerprint)


class RemoteModel:
    """An `api.model.Model`."""

    def __init__(
        self, settings: ModelSettings, handle: DeploymentHandle, monitor: Monitor, metrics: ModelMetrics
    ) -> None:
        self.name = settings.served_name
        self.settings = settings
        self.handle = handle.options(method_name="generate", stream=True)
        self.monitor = monitor
        self.metrics = metrics
        self.adapters = settings.adapters
        model, engine = settings.model, settings.engine
        self.prompter = Prompter(open_checkpoint(model, engine), load_tokenizer(model, engine), engine)
        self.prompter.chat_template()  # takes seconds the first time: spend them while the worker loads

    def problem(self) -> str | None:
        return self.monitor.problem(self.handle.deployment_name)

    def replicas(self) -> dict[str, int]:
        return self.monitor.replicas(self.handle.deployment_name)

    async def generate(self, requests: list[Request]) -> AsyncGenerator[list[Delta], None]:
        ledger = Ledger(requests, self.settings.model)
        call = Call(requests, self.settings.model)
        for deaths in range(SURVIVED_DEATHS + 1):
            try:
                async with aclosing(self.attempt(call, admitted=deaths > 0)) as chunks:
                    async for chunk in chunks:
                        ledger.record(chunk)
                        if chunk.deltas:
                            yield chunk.deltas
                return
            except RayActorError:
                logger.warning("Request %s lost its replica of %s.", requests[0].id, self.name)
            call = ledger.remainder()
            if not call.requests:
                return
            if deaths < SURVIVED_DEATHS:
                self.metrics.count("resumed_streams")
        raise EngineError(f"{SURVIVED_DEATHS + 1} replicas of {self.name} died while running this request.")

    async def attempt(self, call: Call, admitted: bool) -> AsyncGenerator[Chunk, None]:
        stream, first = await self.open(call, admitted)
        try:
            yield decode(first)
            async for encoded in stream:
                yield decode(encoded)
        except (GeneratorExit, asyncio.CancelledError):
            stream.cancel()  # leaving Serve's stream would not stop the replica
            raise

    async def open(self, call: Call, admitted: bool) -> tuple[DeploymentResponseGenerator, bytes]:
        """Waits until a replica has the call. One that was admitted before is never turned away."""
        try:
            async with asyncio.timeout(self.settings.queue_timeout_s):
                while True:
                    try:
                        return await self.send(call)
                    except BackPressureError:
                        if not admitted:
                            raise OverloadedError(f"The queue of {self.name} is full. Try again.") from None
                    await asyncio.sleep(REQUEUE_S)
        except TimeoutError:
            waited = f"No replica of {self.name} took the request in {self.settings.queue_timeout_s:g} s."
            raise EngineError(f"{waited} {self.problem() or 'They are busy or starting.'}") from None
        except DeploymentUnavailableError:
            raise EngineError(f"{self.name} failed to start. {self.problem() or ''}") from None

    async def send(self, call: Call) -> tuple[DeploymentResponseGenerator, bytes]:
        stream = self.handle.remote(call)
        assert isinstance(stream, DeploymentResponseGenerator)
        try:
            return stream, await anext(stream)
        except asyncio.CancelledError:
            stream.cancel()
            raise
        except RayTaskError as error:
            raise error.cause from None  # without the replica's traceback, which is not for clients
