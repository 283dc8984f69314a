"""A request that waits for its grammar to compile holds up no request that has none."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from rayllm import LLM, AsyncLLM, RequestError, SamplingParams
from rayllm.api.app import create_app
from rayllm.api.metrics import Metrics
from rayllm.engine.inputs import grammar
from rayllm.engine.request import Delta
from tests.checkpoints import make_checkpoint

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "json_schema", "schema": {}}
CONSTRAINED = [
    ("/generate", {"guided_json": {}}),
    ("/v1/completions", {"guided_regex": "a"}),
    ("/v1/completions", {"guided_choice": ["a"]}),
    ("/v1/completions", {"guided_grammar": 'start: "a"'}),
    ("/v1/completions", {"structured_outputs": {"regex": "a"}}),
    ("/v1/chat/completions", {"response_format": SCHEMA}),
    ("/v1/chat/completions", {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}),
    ("/v1/responses", {"text": {"format": SCHEMA}}),
    ("/v1/messages", {"output_config": {"format": SCHEMA}}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


async def overtake(monkeypatch, constrained, plain):
    """Gives both results. The grammar is refused, and only once `plain` has ended."""
    compiling, overtaken = threading.Event(), threading.Event()

    def try_grammar(kind, text):
        compiling.set()
        raise ValueError("it was overtaken" if overtaken.wait(20) else "it held up the other request")

    monkeypatch.setattr(grammar, "try_grammar", try_grammar)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))  # one request would fill it
    waiting = asyncio.create_task(constrained)
    while not (compiling.is_set() or waiting.done()):
        await asyncio.sleep(0.01)
    answer = await plain
    overtaken.set()
    return *await asyncio.gather(waiting, return_exceptions=True), answer


@pytest.mark.parametrize(("path", "fields"), CONSTRAINED)
def test_over_http(folder, monkeypatch, path, fields):
    async def generate(requests):
        yield [Delta(requests[0].id, 0, "b", [1], "stop")]

    metrics, input_processor = Metrics(), LLM(folder, device="cpu").llm_engine.input_processor
    model = SimpleNamespace(
        name="m", input_processor=input_processor, adapters={}, metrics=metrics.of("m"), generate=generate
    )
    http = httpx.AsyncClient(transport=httpx.ASGITransport(create_app([model], metrics)), base_url="http://localhost")
    body = {"input": "a"} if path == "/v1/responses" else {"prompt": "a", "messages": HELLO}
    posts = http.post(path, json=body | fields), http.post(path, json=body)
    refusal, answer = asyncio.run(overtake(monkeypatch, *posts))
    assert "it was overtaken" in refusal.text and answer.is_success


def test_in_asyncio(folder, monkeypatch):
    async def main():
        async with AsyncLLM(folder, device="cpu") as llm:

            async def read(**constraint):
                return [output async for output in llm.generate("a", SamplingParams(max_tokens=1, **constraint))]

            return await overtake(monkeypatch, read(guided_regex="a"), read())

    refusal, outputs = asyncio.run(main())
    assert isinstance(refusal, RequestError) and "it was overtaken" in str(refusal) and outputs[-1].finished
