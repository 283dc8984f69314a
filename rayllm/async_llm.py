"""Streams replies to asyncio tasks, which share one batch."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from secrets import token_hex
from typing import Any, Self, TypeVar

from rayllm.engine.adapters import LoRARequest
from rayllm.engine.async_control import AsyncControl, PauseMode
from rayllm.engine.control import EngineStatus
from rayllm.engine.core import Stats
from rayllm.engine.inputs.grammar import constraints_of, prepare_in_thread
from rayllm.engine.params import RequestOutputKind, SamplingParams
from rayllm.engine_args import EngineArgs
from rayllm.errors import EngineError, RequestError
from rayllm.llm_engine import LLMEngine, Prompt
from rayllm.outputs import RequestOutput

Result = TypeVar("Result")
Message = RequestOutput | BaseException | None  # None ends a stream that was aborted


class Mailbox(asyncio.Queue[Message]):
    starting: asyncio.Task[None]
    kind: RequestOutputKind | None = None  # once the engine has the request

    def post(self, message: Message) -> None:
        """A cumulative output replaces what a slow reader has not taken yet, since it holds all before it."""
        if self.kind != RequestOutputKind.DELTA and not self.empty():
            self.get_nowait()
        self.put_nowait(message)


class AsyncLLM:
    """Takes the arguments of `LLM`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self.engine = LLMEngine(model, **settings)
        if self.engine.vocabulary:
            self.engine.vocabulary.build_ahead()
        self.thread = ThreadPoolExecutor(1, "engine")  # every use of the engine queues here
        self.mailboxes: dict[str, Mailbox] = {}
        self.stepping: asyncio.Task[None] | None = None
        self.gate = AsyncControl(self)
        self.stats_before_control: Stats | None = None  # while a control call holds the thread, maybe for minutes

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **unused: Any) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields an output of the `output_kind` whenever the reply has grown. Closing or cancelling this aborts it."""
        request_id = request_id or token_hex(8)
        if request_id in self.mailboxes:
            raise RequestError(f"A request with the id {request_id!r} is already running.", "request_id")
        mailbox = self.mailboxes[request_id] = Mailbox()
        # In a task of its own, so that an abort ends the stream while it is still prepared or waits out a pause.
        mailbox.starting = asyncio.create_task(self.start(request_id, prompt, sampling_params, lora_request, priority))
        try:
            while (output := await mailbox.get()) is not None:
                if isinstance(output, BaseException):
                    raise output
                yield output
                if output.finished:
                    return
        finally:
            if self.mailboxes.get(request_id) is mailbox:
                self.end(request_id)

    async def start(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None, lora: LoRARequest | None, priority: int
    ) -> None:
        try:
            constrained = isinstance(params, SamplingParams) and bool(constraints_of(params))
            request, text = await prepare_in_thread(
                self.engine.prepare, request_id, prompt, params, lora, priority, constrained=constrained
            )
            await self.gate.admit()
            await self.on_thread(self.engine.start, request, text)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in the tokenizer is no `Exception`
            self.post(request_id, error)
        else:
            self.mailboxes[request_id].kind = request.params.output_kind
            self.start_stepping()

    def end(self, request_id: str) -> None:
        """Frees the id at once, though its reader may not have come to the end."""
        self.mailboxes.pop(request_id).starting.cancel()
        self.thread.submit(self.engine.abort_request, [request_id])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
        for one in request_ids:
            self.post(one, None)
        await self.on_thread(self.engine.abort_request, request_ids)

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = False) -> None:
        """New requests wait. Those that run are aborted with what they have, waited for, or kept as they are."""
        await self.gate.pause(mode, clear_cache)

    async def resume_generation(self) -> None:
        await self.gate.resume()

    async def is_paused(self) -> bool:
        return self.gate.is_paused

    async def update_weights(self, weights: Any, version: str | int | None = None) -> None:
        """See `LLM.update_weights`. It waits for running requests. Good weights abort those that a pause has kept."""
        await self.gate.update_weights(*await asyncio.to_thread(self.engine.prepare_update, weights, version))

    async def sleep(self, level: int = 1, mode: PauseMode = "wait") -> None:
        await self.gate.sleep(level, mode)

    async def wake_up(self, tags: Collection[str] | None = None) -> None:
        await self.gate.wake_up(tags)

    async def is_sleeping(self) -> bool:
        return self.engine.is_sleeping()

    async def reset_prefix_cache(self) -> bool:
        await self.gate.reset_prefix_cache()
        return True

    @property
    def status(self) -> EngineStatus:
        return self.engine.core.status

    async def control(self, method: str, *arguments: Any) -> None:
        """A caller that is cancelled cannot stop the thread, so new requests must wait for the thread."""

        async def run() -> None:
            with self.gate.held():
                try:
                    self.stats_before_control = await self.on_thread(self.engine.stats)
                    await self.on_thread(self.engine.control, method, *arguments)
                finally:
                    self.stats_before_control = None
                    self.start_stepping()

        await asyncio.shield(run())

    async def has_requests(self) -> bool:
        return await self.on_thread(self.engine.has_unfinished_requests)

    async def interrupt(self) -> None:
        async def run() -> None:
            self.deliver(await self.on_thread(self.engine.interrupt))

        await asyncio.shield(run())  # or a cancelled caller would lose the streams' last outputs

    async def on_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self.thread.submit(function, *arguments))

    def start_stepping(self) -> None:
        if not self.stepping or self.stepping.done():
            self.stepping = asyncio.create_task(self.keep_stepping())

    async def keep_stepping(self) -> None:
        try:
            while self.engine.has_unfinished_requests() and self.status.can_step and not self.engine.closed:
                self.deliver(await self.on_thread(self.step))
        except Exception as error:
            self.fail_all(error)

    def step(self) -> list[RequestOutput]:
        """A sleep may have been ahead of it in the thread's queue."""
        return self.engine.step() if self.status.can_step else []

    def deliver(self, outputs: list[RequestOutput]) -> None:
        """A step that began before a request did may bring an output of an earlier one with the same id."""
        for output in outputs:
            if (mailbox := self.mailboxes.get(output.request_id)) and mailbox.kind is not None:
                self.post(output.request_id, RequestError(output.error) if output.error else output)

    def post(self, request_id: str, message: Message) -> None:
        if mailbox := self.mailboxes.get(request_id):
            mailbox.post(message)
            if not isinstance(message, RequestOutput) or message.finished:
                self.end(request_id)

    def fail_all(self, error: Exception) -> None:
        for request_id in list(self.mailboxes):
            self.post(request_id, error)

    def get_tokenizer(self) -> Any:
        return self.engine.get_tokenizer()

    def stats(self) -> Stats:
        return self.stats_before_control or self.thread.submit(self.engine.stats).result()

    def close(self) -> None:
        self.thread.submit(self.engine.close).result()
        self.fail_all(EngineError("The engine has been closed."))
        self.gate.is_open.set()  # or a later request would wait out the pause

    shutdown = close  # vLLM's name

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()


AsyncLLMEngine = AsyncLLM  # vLLM's older name
