"""The ingress's end of a model deployment. It carries a reply on when its replica dies."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from rayllm.api.errors import OverloadedError
from rayllm.api.metrics import ModelMetrics
from rayllm.chat.template import describe_tool_calling
from rayllm.deployments.cluster.status import Monitor
from rayllm.deployments.ingress.pacing import Inbox, LostFrameError, Pacer
from rayllm.deployments.ingress.receiver import Receiver
from rayllm.deployments.messages import GenerateCall
from rayllm.deployments.settings import ModelSettings
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.inputs.processor import InputProcessor
from rayllm.engine.inputs.tokenizer import load_tokenizer
from rayllm.engine.request import Delta, Progress, Request
from rayllm.errors import EngineError

logger = logging.getLogger("ray.serve")

SURVIVED_DEATHS = 3  # a request that itself kills engines must not do so for ever
REQUEUE_S = 0.25
STRAGGLERS_S = 5.0  # for which frames may still come after their call has returned


class ResumeState:
    """What the client has of each choice, which is all that another replica needs to go on."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.fingerprint: int | None = None
        self.progress = {one.id: [Progress([], 0) for _ in range(one.params.n)] for one in requests}

    def record(self, deltas: list[Delta], fingerprint: int | None) -> None:
        self.fingerprint = fingerprint
        for delta in deltas:
            progress = self.progress[delta.request_id][delta.index]
            progress.token_ids += delta.token_ids
            progress.characters += len(delta.text)
            progress.finished = delta.finish_reason is not None

    def remainder(self) -> list[Request]:
        return [
            replace(request, resume=self.progress[request.id])
            for request in self.requests
            if not all(progress.finished for progress in self.progress[request.id])
        ]


class RemoteModel:
    """An `api.model.Model`."""

    def __init__(
        self,
        settings: ModelSettings,
        handle: DeploymentHandle,
        monitor: Monitor,
        metrics: ModelMetrics,
        receiver: Receiver,
        pacer: Pacer,
    ) -> None:
        self.name = settings.served_name
        self.settings = settings
        self.handle = handle.options(method_name="generate")
        self.monitor = monitor
        self.metrics = metrics
        self.receiver = receiver
        self.pacer = pacer
        self.adapters = settings.adapters
        model, engine = settings.model, settings.engine
        self.input_processor = InputProcessor(open_checkpoint(model, engine), load_tokenizer(model, engine), engine)
        describe_tool_calling(self.input_processor)  # takes seconds the first time: spend them while the worker loads

    def problem(self) -> str | None:
        return self.monitor.problem(self.handle.deployment_name)

    def replicas(self) -> dict[str, int]:
        return self.monitor.replicas(self.handle.deployment_name)

    async def generate(self, requests: list[Request]) -> AsyncGenerator[list[Delta], None]:
        resume_state = ResumeState(requests)
        for deaths in range(SURVIVED_DEATHS + 1):
            try:
                async with aclosing(self.attempt(requests, resume_state, admitted=deaths > 0)) as chunks:
                    async for deltas in chunks:
                        yield deltas
                return
            except RayActorError:
                fate = "died"
            except LostFrameError:
                fate = "could not reach the ingress's port"
            logger.warning("Request %s: its replica of %s %s.", requests[0].id, self.name, fate)
            requests = resume_state.remainder()
            if not requests:
                return
            if deaths < SURVIVED_DEATHS:
                self.metrics.count("resumed_streams")
        raise EngineError(f"{SURVIVED_DEATHS + 1} replicas of {self.name} {fate} while running this request.")

    async def attempt(
        self, requests: list[Request], resume_state: ResumeState, admitted: bool
    ) -> AsyncGenerator[list[Delta], None]:
        with self.receiver.open_inbox() as (number, inbox):
            call = GenerateCall(requests, self.settings.model, resume_state.fingerprint, self.receiver.address, number)
            running = asyncio.create_task(self.run(call, inbox, admitted))
            try:
                await self.until_taken(inbox)
                async with aclosing(self.pacer.chunks(inbox, requests[0].stream)) as chunks:
                    async for deltas in chunks:
                        resume_state.record(deltas, inbox.fingerprint)
                        yield deltas
                await running  # so that Serve has freed its place before the client can ask again
            finally:
                running.cancel()

    async def until_taken(self, inbox: Inbox) -> None:
        try:
            async with asyncio.timeout(self.settings.queue_timeout_s):
                await inbox.wait()
        except TimeoutError:
            waited = f"No replica of {self.name} took the request in {self.settings.queue_timeout_s:g} s."
            raise EngineError(f"{waited} {self.problem() or 'They are busy or starting.'}") from None

    async def run(self, call: GenerateCall, inbox: Inbox, admitted: bool) -> None:
        """Tells the inbox how the call ends."""
        try:
            await self.send(call, admitted)
        except RayTaskError as error:
            inbox.fail(error.cause)  # without the replica's traceback, which is not for clients
        except DeploymentUnavailableError:
            inbox.fail(EngineError(f"{self.name} failed to start. {self.problem() or ''}"))
        except Exception as error:
            inbox.fail(error)
        else:
            asyncio.get_running_loop().call_later(STRAGGLERS_S, inbox.fail, LostFrameError())

    async def send(self, call: GenerateCall, admitted: bool) -> None:
        """A call that was admitted before is never turned away."""
        while True:
            response = self.handle.remote(call)
            assert isinstance(response, DeploymentResponse)
            try:
                await response
                return
            except asyncio.CancelledError:
                response.cancel()  # leaving it would not stop the replica
                raise
            except BackPressureError:
                if not admitted:
                    raise OverloadedError(f"The queue of {self.name} is full. Try again.") from None
            await asyncio.sleep(REQUEUE_S)
