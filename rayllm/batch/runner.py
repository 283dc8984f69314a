"""Answers the lines of a batch by calling the API's own routes in this process."""

import asyncio
from collections.abc import AsyncIterator, Iterable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from secrets import token_hex
from typing import Any, Self

import msgspec

from rayllm.api.app import create_app
from rayllm.api.metrics import Metrics
from rayllm.api.wire import decode, json_line
from rayllm.batch.files import MAX_LINE_BYTES, Line, result_id
from rayllm.batch.local_model import LocalModel
from rayllm.config import DEFAULT_MAX_NUM_SEQS, EngineConfig
from rayllm.engine.adapters import open_adapters
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.identity import pin_revisions, stored_weights
from rayllm.engine.outputs.parallel_sampling import choice_seed
from rayllm.errors import EngineError
from rayllm.llm_engine import LLMEngine


@dataclass(frozen=True)
class BatchModel:
    model: str
    names: list[str]  # that a body's `model` may give
    engine: dict[str, Any]
    adapters: dict[str, str]
    identity: str  # of the weights; a run may go on under other settings, such as a smaller batch

    @classmethod
    def pin(cls, model: str, names: list[str], engine: dict[str, Any], adapters: dict[str, str]) -> Self:
        """Resolves a branch once for all replicas. A wrong name fails here, before any engine starts."""
        settings = pin_revisions(model, EngineConfig.parse(engine))
        weights = stored_weights(open_checkpoint(model, settings), settings)
        opened = open_adapters(adapters, settings.download_dir, settings.hf_token)
        digests = sorted((one.name, one.digest) for one in opened)
        commits = settings.model_dump(include={"revision", "tokenizer_revision"})
        return cls(model, names, engine | commits, adapters, repr((weights, digests)))


class BatchRequest(msgspec.Struct):
    custom_id: str
    url: str
    body: dict[str, Any]
    method: str = "POST"


class BatchRunner:
    def __init__(self, spec: BatchModel) -> None:
        self.spec = spec
        self.engine = LLMEngine(spec.model, **{"enable_lora": bool(spec.adapters)} | spec.engine)
        metrics, (name, *aliases) = Metrics(), spec.names
        self.model = LocalModel(name, self.engine, metrics.of(name), spec.adapters)
        self.app = create_app([self.model], metrics)
        self.app.state.catalog.aliases = dict.fromkeys(aliases, name)
        # Enough that the engine always has a queue.
        self.max_running = 2 * (self.engine.settings.max_num_seqs or max(DEFAULT_MAX_NUM_SEQS.values()))

    async def run(self, lines: Iterable[Line]) -> AsyncIterator[bytes]:
        """Gives each result as it comes, so that a long reply holds up no other."""
        finished: asyncio.Queue[asyncio.Task[bytes]] = asyncio.Queue()
        running: set[asyncio.Task[bytes]] = set()
        rest = iter(lines)
        try:
            while True:
                if len(running) < self.max_running and finished.empty() and (line := next(rest, None)):
                    running.add(task := asyncio.create_task(self.answer(line)))
                    task.add_done_callback(finished.put_nowait)
                elif running:
                    running.remove(task := await finished.get())
                    yield task.result()
                else:
                    return
        finally:  # or asyncio prints a traceback for each line that a stopped engine has failed
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def answer(self, line: Line) -> bytes:
        """Raises if the engine has stopped: that is no verdict on the line, which a later run must try again."""
        result: dict[str, Any] = {"id": result_id(line, self.spec.identity), "custom_id": None, "response": None}
        try:
            request = read_request(line, result)
        except (ValueError, RecursionError) as error:
            message = f"Line {line.number} must be a JSON object with custom_id, url and body: {error}"
            return json_line(result | {"error": {"code": "invalid_request", "message": message}})
        if (seed := self.engine.settings.seed) is not None and request.body.get("seed") is None:
            request.body["seed"] = choice_seed(seed, line.number)  # the same in any order, on any replica
        status, body = await self.call(request)
        if self.model.failure:
            raise EngineError(self.model.failure)
        result["response"] = {"status_code": status, "request_id": token_hex(12), "body": msgspec.Raw(body)}
        return json_line(result | {"error": None if status == 200 else summarize_error(body)})

    async def call(self, request: BatchRequest) -> tuple[int, bytes]:
        path = request.url.rstrip("/")
        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()  # after the body it stays silent, as a client does
        body = request.body | {"stream": False, "store": False}  # no line can refer to another's reply
        incoming.put_nowait({"type": "http.request", "body": msgspec.json.encode(body)})
        sent: list[MutableMapping[str, Any]] = []

        async def send(message: MutableMapping[str, Any]) -> None:
            sent.append(message)

        with suppress(Exception):  # the application logs an unexpected error and answers 500, and then raises it
            await self.app(scope, incoming.get, send)
        return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def read_request(line: Line, result: dict[str, Any]) -> BatchRequest:
    """Puts the `custom_id` into the result as soon as it is known, so that an error carries it."""
    if len(line.text) > MAX_LINE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_LINE_BYTES >> 20} MiB")
    value = decode(line.text)
    if isinstance(value, dict) and isinstance(value.get("custom_id"), str | int):
        result["custom_id"], value["custom_id"] = value["custom_id"], str(value["custom_id"])
    request = msgspec.convert(value, BatchRequest)
    if request.method.upper() != "POST" or not (request.url.startswith("/") and request.url.strip("/")):
        raise ValueError("its method must be POST, and its url a path such as /v1/chat/completions")
    return request


def summarize_error(body: bytes) -> dict[str, Any]:
    error = decode(body)["error"]
    return {"code": error.get("code") or error["type"], "message": error["message"]}
