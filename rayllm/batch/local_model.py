"""An engine in this process, as the API's routes need a model."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import ThreadPoolExecutor

from rayllm.api.metrics import ModelMetrics
from rayllm.api.model import Health
from rayllm.engine.request import Delta, Request
from rayllm.errors import EngineError
from rayllm.llm_engine import LLMEngine

Mailbox = asyncio.Queue[tuple[list[Delta], bool] | Exception]  # one request's deltas, and whether they are its last


class LocalModel:
    """An `api.model.Model`."""

    def __init__(self, name: str, engine: LLMEngine, metrics: ModelMetrics, adapters: Mapping[str, str]) -> None:
        self.name = name
        self.engine = engine
        self.input_processor = engine.input_processor
        self.metrics = metrics
        self.adapters = adapters
        self.thread = ThreadPoolExecutor(1, "engine")  # every use of the engine queues here
        self.mailboxes: dict[str, Mailbox] = {}  # by request id
        self.stepping: asyncio.Task[None] | None = None
        self.failure: str | None = None

    def health(self) -> Health:
        return "failed" if self.failure else "ok"

    def problem(self) -> str | None:
        return self.failure

    def replicas(self) -> dict[str, int]:
        return {} if self.failure else {"RUNNING": 1}

    async def generate(self, requests: list[Request]) -> AsyncGenerator[list[Delta], None]:
        if self.failure:
            raise EngineError(self.failure)
        mailbox: Mailbox = asyncio.Queue()
        for request in requests:
            self.mailboxes[request.id] = mailbox
        try:
            await asyncio.wrap_future(self.thread.submit(self.add, requests))
            if not self.stepping or self.stepping.done():
                self.stepping = asyncio.create_task(self.keep_stepping())
            unfinished = len(requests)
            while unfinished:
                if isinstance(message := await mailbox.get(), Exception):
                    raise message
                unfinished -= message[1]
                yield message[0]
        finally:
            for request in requests:
                del self.mailboxes[request.id]
                self.thread.submit(self.engine.abort_request, request.id)

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            self.engine.output_processor.add(request)

    def step(self) -> dict[str, tuple[list[Delta], bool]]:
        by_request = defaultdict(list)
        for delta in self.engine.next_deltas():
            by_request[delta.request_id].append(delta)
        running = self.engine.output_processor.requests
        return {request_id: (deltas, request_id not in running) for request_id, deltas in by_request.items()}

    async def keep_stepping(self) -> None:
        try:
            while self.engine.output_processor.requests:
                for request_id, message in (await asyncio.wrap_future(self.thread.submit(self.step))).items():
                    if mailbox := self.mailboxes.get(request_id):
                        mailbox.put_nowait(message)
        except Exception as error:
            self.failure = f"The engine has stopped: {error!r}"
            for mailbox in self.mailboxes.values():
                mailbox.put_nowait(EngineError(self.failure))
