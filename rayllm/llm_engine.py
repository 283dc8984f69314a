"""The engine, one step at a time. `LLM` and `AsyncLLM` are built on it."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any, Protocol, Self

from msgspec.structs import replace

from rayllm.config import EngineConfig
from rayllm.engine.adapters import LoRARequest, open_adapter
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.core import EngineCore, Stats
from rayllm.engine.inputs.processor import InputProcessor
from rayllm.engine.inputs.tokenizer import load_tokenizer
from rayllm.engine.inputs.vocabulary import Vocabulary
from rayllm.engine.outputs.processor import OutputProcessor
from rayllm.engine.outputs.sequence_group import Engine
from rayllm.engine.params import DEFAULT_MAX_TOKENS, SamplingParams
from rayllm.engine.request import Delta, Request, SequenceUpdate
from rayllm.errors import EngineError
from rayllm.outputs import RequestOutput, begin_output, extend_output
from rayllm.validation import require

Prompt = str | list[int] | Mapping[str, Any]  # a mapping has `prompt` or `prompt_token_ids`


class EngineCoreLike(Engine, Protocol):
    def step(self) -> list[SequenceUpdate]: ...

    def reset(self) -> None: ...

    def stats(self) -> Stats: ...


class LLMEngine:
    """Takes the keywords of `EngineConfig`. One thread at a time may use it."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        given = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()}
        self.settings = EngineConfig.parse({key: value for key, value in given.items() if value is not None})
        checkpoint = open_checkpoint(os.fspath(model), self.settings)
        self.tokenizer = load_tokenizer(checkpoint.name, self.settings)
        self.input_processor = InputProcessor(checkpoint, self.tokenizer, self.settings)
        self.resources = ExitStack()
        self.core: EngineCoreLike
        if self.settings.ranks == 1:
            from rayllm.engine.worker.worker import Worker

            worker = Worker(checkpoint, self.settings, Vocabulary(checkpoint, self.settings))
            self.core = EngineCore(self.resources.enter_context(closing(worker)), self.settings)
        else:
            from rayllm.deployments.executor.offline import start_ranks

            self.core = self.resources.enter_context(start_ranks(checkpoint.name, self.settings))
        self.output_processor = OutputProcessor(self.core, checkpoint, self.tokenizer)
        self.outputs: dict[str, RequestOutput] = {}
        self.closed = False

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> None:
        self.start(*self.prepare(request_id, prompt, params, lora_request))

    def prepare(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None, lora: LoRARequest | None
    ) -> tuple[Request, str | None]:
        """Checks a request, and gives it with its prompt's text. Any thread may call this."""
        params = params or self.input_processor.make_params(max_tokens=DEFAULT_MAX_TOKENS)
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        unknown = prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}
        require(not unknown, "prompt", f"takes prompt, prompt_token_ids and cache_salt, not {unknown}")
        if prompt.get("cache_salt"):
            params = replace(params, cache_salt=prompt["cache_salt"])
        text = prompt.get("prompt")
        token_ids = prompt.get("prompt_token_ids")
        if token_ids is None:
            require(text, "prompt", "must not be empty")
            token_ids = self.input_processor.encode(prompt["prompt"])
        adapter = open_adapter(lora.lora_name, lora.lora_path, self.settings.download_dir) if lora else None
        return self.input_processor.make_requests({request_id: token_ids}, params, adapter)[0], text

    def start(self, request: Request, text: str | None) -> None:
        if self.closed:
            raise EngineError("The engine has been closed.")
        self.output_processor.add(request)
        self.outputs[request.id] = begin_output(request, text)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            self.output_processor.abort(request_id)
            self.outputs.pop(request_id, None)

    def has_unfinished_requests(self) -> bool:
        return bool(self.outputs)

    def get_num_unfinished_requests(self) -> int:
        return len(self.outputs)

    def step(self) -> list[RequestOutput]:
        """Runs one step, and gives all that there is so far of each request that it advanced."""
        deltas = self.next_deltas()
        advanced = {delta.request_id: self.outputs[delta.request_id] for delta in deltas}
        for delta in deltas:
            extend_output(advanced[delta.request_id], delta, self.tokenizer)
        for request_id in advanced.keys() - self.output_processor.requests.keys():
            output = self.outputs.pop(request_id)
            output.finished = True
            # A constraint may leave a beam search with fewer than `n` ways to go.
            output.outputs = [choice for choice in output.outputs if choice.finished()]
        return [replace(output) for output in advanced.values()]

    def next_deltas(self) -> list[Delta]:
        try:
            return self.output_processor.process(self.core.step())
        except BaseException:  # Ctrl-C too: the next call must find the engine whole
            self.core.reset()
            self.abort_request([*self.outputs, *self.output_processor.requests])
            raise

    def stats(self) -> Stats:
        return self.core.stats()

    def close(self) -> None:
        """Frees the device, or the actors."""
        self.closed = True
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
