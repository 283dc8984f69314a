"""An ingress's end of a model deployment. It resumes a reply when its replica dies, and follows a redeploy."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from msgspec.structs import replace
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from rayllm.api.metrics import ModelMetrics
from rayllm.api.model import Health, ModelChangedError
from rayllm.chat.template import describe_tool_calling
from rayllm.deployments.ingress.admission import Admission
from rayllm.deployments.ingress.pacing import Inbox, LostFrameError, Pacer
from rayllm.deployments.ingress.receiver import Receiver
from rayllm.deployments.messages import GenerateCall
from rayllm.deployments.settings import ModelSettings
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.inputs.processor import InputProcessor
from rayllm.engine.inputs.tokenizer import load_tokenizer
from rayllm.engine.request import Delta, Progress, Request
from rayllm.errors import EngineError, OverloadedError, UnknownModelError

logger = logging.getLogger("ray.serve")

SURVIVED_DEATHS = 3  # a request that itself kills engines must not do so for ever
RESEND_S = 0.5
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


@dataclass
class Link:
    """What all versions of one model share."""

    handle: DeploymentHandle
    admission: Admission
    metrics: ModelMetrics
    receiver: Receiver
    pacer: Pacer
    queue_timeout_s: float
    ingress_rank: int = 0
    versions: dict[str, "asyncio.Future[RemoteModel]"] = field(default_factory=dict)

    async def model(self, settings: ModelSettings) -> "RemoteModel":
        """Loads each version's tokenizer once."""
        if settings.version not in self.versions:
            self.versions[settings.version] = asyncio.ensure_future(asyncio.to_thread(RemoteModel, settings, self))
        try:
            return await asyncio.shield(self.versions[settings.version])
        except Exception:
            self.versions.pop(settings.version, None)
            raise


class RemoteModel:
    """An `api.model.Model`: one version of a model. A redeploy replaces ingresses and replicas at their own pace."""

    def __init__(self, settings: ModelSettings, link: Link) -> None:
        self.name = settings.served_name
        self.version = settings.version
        self.adapters = settings.adapters
        self.link = link
        self.metrics = link.metrics
        model, engine = settings.model, settings.engine
        self.input_processor = InputProcessor(open_checkpoint(model, engine), load_tokenizer(model, engine), engine)
        if engine.seed is not None:  # or all ingresses would hand out the same seeds
            self.input_processor.seeds.seed(engine.seed + (link.ingress_rank << 64))
        describe_tool_calling(self.input_processor)  # takes seconds the first time: spend them while the worker loads

    def health(self) -> Health:
        return self.link.admission.view.status.health

    def problem(self) -> str | None:
        return self.link.admission.view.status.problem

    def replicas(self) -> dict[str, int]:
        return self.link.admission.view.status.replicas

    async def generate(self, requests: list[Request]) -> AsyncGenerator[list[Delta], None]:
        link, resume_state = self.link, ResumeState(requests)
        with link.admission.admit():
            for deaths in range(SURVIVED_DEATHS + 1):
                with link.receiver.open_inbox() as (number, inbox):
                    call = GenerateCall(requests, self.version, resume_state.fingerprint, link.receiver.address, number)
                    running = asyncio.create_task(self.run(call, inbox))
                    try:
                        await self.until_taken(inbox)
                        chunks = link.pacer.chunks(inbox, requests[0].stream, link.admission.view.num_ingresses)
                        async with aclosing(chunks):
                            async for deltas in chunks:
                                resume_state.record(deltas, inbox.fingerprint)
                                yield deltas
                        await running  # so that Serve has freed its place before the client can ask again
                        return
                    except RayActorError:
                        fate = "died"
                    except LostFrameError:
                        fate = "could not reach the ingress's port"
                    finally:
                        running.cancel()
                logger.warning("Request %s: its replica of %s %s.", requests[0].id, self.name, fate)
                requests = resume_state.remainder()
                if not requests:
                    return
                if deaths < SURVIVED_DEATHS:
                    self.metrics.count("resumed_streams")
        raise EngineError(f"{SURVIVED_DEATHS + 1} replicas of {self.name} {fate} while running this request.")

    async def until_taken(self, inbox: Inbox) -> None:
        try:
            async with asyncio.timeout(self.link.queue_timeout_s):
                await inbox.wait()
        except TimeoutError:
            waited = f"No replica of {self.name} took the request in {self.link.queue_timeout_s:g} s."
            raise EngineError(f"{waited} {self.problem() or 'They are busy, starting, paused or asleep.'}") from None

    async def run(self, call: GenerateCall, inbox: Inbox) -> None:
        """Tells the inbox how the call ends."""
        try:
            while other_version := await self.send(call):
                await self.follow(other_version, call)
        except RayTaskError as error:
            inbox.fail(error.cause)  # without the replica's traceback, which is not for clients
        except DeploymentUnavailableError:
            inbox.fail(EngineError(f"{self.name} failed to start. {self.problem() or ''}"))
        except BackPressureError:  # from a limit under the config's `deployments`
            inbox.fail(OverloadedError(f"The queue of {self.name} is full. Try again."))
        except Exception as error:
            inbox.fail(error)
        else:
            if not inbox.complete:
                asyncio.get_running_loop().call_later(STRAGGLERS_S, inbox.fail, LostFrameError())

    async def send(self, call: GenerateCall) -> ModelSettings | None:
        response = self.link.handle.remote(call)
        assert isinstance(response, DeploymentResponse)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()  # leaving it would not stop the replica
            raise

    async def follow(self, running: ModelSettings, call: GenerateCall) -> None:
        """A replica of another version got the call. Returns if it should be sent again as it is."""
        adapter = call.requests[0].adapter
        model = await self.link.model(running)
        if adapter is None or adapter.name in model.adapters or adapter.name not in self.adapters:  # or not configured
            raise ModelChangedError(model)
        if not self.link.admission.view.status.is_updating:
            raise UnknownModelError(f"The replicas of {self.name} do not serve the adapter {adapter.name!r}.", "model")
        await asyncio.sleep(RESEND_S)  # until a replica of the version that has it is up
