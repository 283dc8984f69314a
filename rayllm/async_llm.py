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
from rayllm.engine.request import Request
from rayllm.engine_args import EngineArgs
from rayllm.errors import EngineError, RequestError
from rayllm.llm_engine import LLMEngine, Prompt
from rayllm.outputs import RequestOutput

Result = TypeVar("Result")
Message = RequestOutput | Exception | None  # None ends a stream that was aborted


class Mailbox(asyncio.Queue[Message]):
    def __init__(self, kind: RequestOutputKind) -> None:
        super().__init__()
        self.kind = kind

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
        constrained = bool(sampling_params and constraints_of(sampling_params))
        prepared = await prepare_in_thread(
            self.engine.prepare, request_id, prompt, sampling_params, lora_request, priority, constrained=constrained
        )
        mailbox = self.open_mailbox(prepared[0])
        try:
            await self.gate.admit()
            if mailbox.empty():  # else it was aborted while it waited
                await self.on_thread(self.engine.start, *prepared)
                self.start_stepping()
            while (output := await mailbox.get()) is not None:
                if isinstance(output, Exception):
                    raise output
                yield output
                if output.finished:
                    return
        finally:
            del self.mailboxes[request_id]
            self.thread.submit(self.engine.abort_request, request_id)

    def open_mailbox(self, request: Request) -> Mailbox:
        if request.id in self.mailboxes:
            raise RequestError(f"A request with the id {request.id!r} is already running.", "request_id")
        return self.mailboxes.setdefault(request.id, Mailbox(request.params.output_kind))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
        await self.on_thread(self.engine.abort_request, request_ids)
        for one in request_ids:
            self.post(one, None)

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = False) -> None:
        """New requests wait. Those that run are aborted with what they have, waited for, or kept as they are."""
        await self.gate.pause(mode, clear_cache)

    async def resume_generation(self) -> None:
        await self.gate.resume()

    async def is_paused(self) -> bool:
        return self.gate.is_paused

    async def update_weights(self, weights: Any, version: str | int | None = None) -> None:
        """See `LLM.update_weights`. It waits for running requests, and aborts those that a pause has kept."""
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
        try:
            await self.on_thread(self.engine.control, method, *arguments)
        finally:
            self.start_stepping()

    async def has_requests(self) -> bool:
        return await self.on_thread(self.engine.has_unfinished_requests)

    async def interrupt(self) -> None:
        self.deliver(await self.on_thread(self.engine.interrupt))

    async def on_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self.thread.submit(function, *arguments))

    def start_stepping(self) -> None:
        if not self.stepping or self.stepping.done():
            self.stepping = asyncio.create_task(self.keep_stepping())

    async def keep_stepping(self) -> None:
        try:
            while self.engine.has_unfinished_requests() and self.status.can_step and not self.engine.closed:
                self.deliver(await self.on_thread(self.engine.step))
        except Exception as error:
            self.fail_all(error)

    def deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            self.post(output.request_id, RequestError(output.error) if output.error else output)

    def post(self, request_id: str, message: Message) -> None:
        if mailbox := self.mailboxes.get(request_id):
            mailbox.post(message)

    def fail_all(self, error: Exception) -> None:
        for request_id in self.mailboxes:
            self.post(request_id, error)

    def get_tokenizer(self) -> Any:
        return self.engine.get_tokenizer()

    def stats(self) -> Stats:
        return self.thread.submit(self.engine.stats).result()

    def close(self) -> None:
        self.thread.submit(self.engine.close).result()
        self.fail_all(EngineError("The engine has been closed."))
        self.gate.is_open.set()  # for the requests that wait out a pause

    shutdown = close  # vLLM's name

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()


AsyncLLMEngine = AsyncLLM  # vLLM's older name
