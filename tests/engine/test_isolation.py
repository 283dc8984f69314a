"""One request harms no other: it kills no engine, takes no memory without bound, and stalls no stream.

No test here reads a clock. They check where work runs and how large it is; `benchmarks/stalls.py` has the times.
"""

import asyncio
import json
import random
import threading
from types import SimpleNamespace

import httpx
import msgspec
import pytest
from fastapi import HTTPException

from rayllm import RequestError, SamplingParams
from rayllm.api import reply, vllm, wire
from rayllm.api.app import create_app
from rayllm.api.metrics import Metrics
from rayllm.api.openai import chat, completions
from rayllm.api.openai.logprobs import LogprobFormatter
from rayllm.batch.local_model import LocalModel
from rayllm.engine.outputs.choice import Choice
from rayllm.engine.outputs.processor import OutputProcessor
from rayllm.engine.request import Request, SequenceUpdate
from rayllm.engine.step import TokenLogprobs
from tests.checkpoints import VOCAB_SIZE

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = SamplingParams(seed=1, max_tokens=6, ignore_eos=True)


@pytest.fixture
def post(cpu_llm):
    """Calls the API on this thread's event loop."""
    metrics = Metrics()
    app = create_app([LocalModel("m", cpu_llm.llm_engine, metrics.of("m"), {})], metrics)

    async def post(path, body):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
            return await http.post(path, json={"ignore_eos": True, "seed": 0} | body)

    return lambda path, **body: asyncio.run(post(path, body))


def threads_of(monkeypatch, owner, name):
    """The threads on which a function is called from now on."""
    threads, original = set(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: threads.add(threading.current_thread()) or original(*given))
    return threads


def events(response):
    return [json.loads(line[6:]) for line in response.text.split("\n\n") if line.startswith("data: {")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("best_of", [2, 3])
def test_prompt_logprobs_are_there_whichever_choice_runs_first(cpu_llm, best_of, stream):
    launched, engine = [], cpu_llm.llm_engine
    processor = OutputProcessor(SimpleNamespace(add=launched.append), engine.input_processor.checkpoint, None)
    processor.add(Request("r", [1, 2], SamplingParams(n=2, best_of=best_of, prompt_logprobs=0), stream=stream))
    expected, deltas = [TokenLogprobs(2, -1.0, 1, [], [])], []
    for sequence in reversed(launched):
        own = None if sequence.params.prompt_logprobs is None else expected
        deltas += processor.process([SequenceUpdate(sequence.id, [3], "length", prompt_logprobs=own)])
    assert sorted(delta.index for delta in deltas) == [0, 1]
    assert [delta.prompt_logprobs for delta in deltas] == [expected, None]  # they travel once


def fail_at_the_third_token(generated, logits):
    return logits / (2 - len(generated)) ** -1


def test_a_prompt_that_fails_leaves_the_replies_of_the_others(cpu_llm, caplog):
    failing = SamplingParams(logits_processors=[fail_at_the_third_token], ignore_eos=True)
    first, failed, last = cpu_llm.generate(["a", "b", "c"], [SEEDED, failing, SEEDED])
    assert [first.outputs, last.outputs] == [output.outputs for output in cpu_llm.generate(["a", "c"], SEEDED)]
    assert "ZeroDivisionError" in failed.error and failed.outputs[0].finish_reason == "abort"
    assert "1 of 3 prompts failed" in caplog.text and "prompts[1]: One of the logits_processors" in caplog.text
    with pytest.raises(RequestError, match=r"^One of the logits_processors"):
        cpu_llm.generate("b", failing)


def test_an_invalid_prompt_is_named_before_any_work(cpu_llm):
    steps = cpu_llm.stats().steps
    with pytest.raises(RequestError, match=r"^prompts\[2\]: prompt holds a token id outside"):
        cpu_llm.generate(["a", "b", [VOCAB_SIZE]], [SEEDED, SEEDED, SamplingParams(max_tokens=99)])
    assert cpu_llm.stats().steps == steps


def test_a_reply_that_cannot_be_decoded_fails_alone(cpu_llm, monkeypatch):
    write = Choice.write
    monkeypatch.setattr(Choice, "write", lambda self, *text: 1 / 0 if self.params.stop else write(self, *text))
    failed, other = cpu_llm.generate(["a", "b"], [SamplingParams(stop="x"), SEEDED])
    assert "ZeroDivisionError" in failed.error and len(other.outputs[0].token_ids) == 6
    assert cpu_llm.stats().running == 0


def test_a_large_body_is_parsed_and_validated_off_the_event_loop(post, monkeypatch):
    decoding = threads_of(monkeypatch, msgspec.json, "decode")
    handed_over, parse = [], wire.parse
    monkeypatch.setattr(wire, "parse", lambda *given: handed_over.append(parse(*given)) or handed_over[0])
    response = post("/v1/chat/completions", messages=HELLO, max_tokens=1, stop_token_ids=[7] * 100_000)
    assert response.is_success and decoding and threading.current_thread() not in decoding
    assert isinstance(handed_over[0], chat.ChatBody)  # so FastAPI has nothing left to validate


@pytest.mark.parametrize("body", [b"[%b0]" % (b"0," * 4_000_000), b"{%b}" % (b'"a":0,' * 200_000)], ids=len)
def test_a_body_of_too_many_values_is_refused_before_it_is_decoded(body, monkeypatch):
    monkeypatch.delattr(msgspec.json, "decode")
    with pytest.raises(HTTPException, match="over the limit"):
        wire.parse(body, None)


def test_the_limits_of_a_body_see_through_strings_wherever_it_is_cut(monkeypatch):
    def make(rng, depth):
        text = "".join(rng.choices('\\"[]{},a', k=rng.randrange(6)))
        return rng.choice([[text, inner := make(rng, depth - 1)], {text: inner}]) if depth else text

    monkeypatch.setattr(wire, "MAX_DEPTH", 4)
    for seed in range(300):
        rng = random.Random(seed)
        monkeypatch.setattr(wire, "SCAN_BYTES", rng.randint(1, 9))
        wire.check_limits(json.dumps(make(rng, 4)).encode(), wire.MAX_ITEMS)
        with pytest.raises(HTTPException, match="nests deeper"):
            wire.check_limits(json.dumps(make(rng, 5)).encode(), wire.MAX_ITEMS)


@pytest.mark.parametrize("stream", [False, True])
def test_many_logprobs_are_shaped_off_the_event_loop_and_encoded_in_parts(post, monkeypatch, stream):
    shaping, lengths, encode = threads_of(monkeypatch, LogprobFormatter, "by_text"), [], msgspec.json.encode

    def longest_list_of_objects(value):
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        own = sum(isinstance(child, dict) for child in value) if isinstance(value, list) else 0
        return max([own, *map(longest_list_of_objects, children)])

    monkeypatch.setattr(msgspec.json, "encode", lambda v: lengths.append(longest_list_of_objects(v)) or encode(v))
    response = post("/v1/completions", prompt=[64] * 250, echo=True, logprobs=20, n=3, max_tokens=1, stream=stream)
    assert shaping and threading.current_thread() not in shaping and max(lengths) <= wire.ENCODED_AT_ONCE
    choices = [event["choices"][0] for event in events(response)] if stream else response.json()["choices"]
    tops = [choice["logprobs"]["top_logprobs"] for choice in choices]
    assert [len(top) for top in tops] == [251] * 3 and tops[0][:250] == tops[1][:250] == tops[2][:250]
    assert tops[0][0] is None and all(tops[0][1:])


def test_a_long_echo_is_decoded_off_the_event_loop(post, monkeypatch):
    decoding = threads_of(monkeypatch, completions, "decode_with_offsets")
    monkeypatch.setattr(reply, "INLINE_ITEMS", 100)
    response = post("/v1/completions", prompt="a" * 200, echo=True, max_tokens=1, stream=True)
    assert "a" * 200 in response.text and decoding and threading.current_thread() not in decoding


def test_a_whole_reply_with_many_logprobs_arrives_in_parts_and_is_bounded(post, monkeypatch):
    body = {"prompt": "a", "logprobs": 2, "n": 2, "max_tokens": 8}
    expected = post("/v1/completions", **body).json()["choices"]
    monkeypatch.setattr(reply, "LOGPROBS_AT_ONCE", 10)
    monkeypatch.setattr(wire, "SEND_BYTES", 100)
    assert post("/v1/completions", **body).json()["choices"] == expected
    monkeypatch.setattr(reply, "MAX_LOGPROBS", 30)
    assert "over 30 logprobs" in post("/v1/completions", **body).json()["error"]["message"]


def test_a_stream_of_generate_grows_with_its_tokens_and_not_with_their_square(post, monkeypatch):
    body = {"prompt": "a" * 200, "n": 4, "max_tokens": 40}
    monkeypatch.setattr(vllm, "STREAM_BYTES", 4000)
    monkeypatch.setattr(vllm, "STREAM_BYTES_PER_TOKEN", 16)
    lines = post("/generate", **body, stream=True).content.splitlines()
    assert len(lines) > 4 and sum(map(len, lines[:-1])) < 4000 + 16 * 4 * 40 + 100
    assert json.loads(lines[-1]) == post("/generate", **body).json()


@pytest.mark.parametrize(
    "path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/generate"]
)
def test_every_stream_is_bounded(post, cpu_llm, monkeypatch, path):
    monkeypatch.setattr(wire, "MAX_STREAM_BYTES", 1000)
    prompt = {"input": "a"} if path == "/v1/responses" else {"prompt": "a", "messages": HELLO}
    before = cpu_llm.stats().generated_tokens
    response = post(path, **prompt, max_tokens=200, logit_bias={64: 100}, stream=True)
    assert "stream is over the limit" in response.text and len(response.content) < 3000
    assert cpu_llm.stats().generated_tokens - before < 100


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/generate", {"prompt": "a" * 200_000, "truncate_prompt_tokens": 5, "n": 128}, "characters of the prompt"),
        ("/v1/completions", {"prompt": [[64] * 250] * 8, "n": 128, "prompt_logprobs": 20}, "would number 5376000"),
        ("/v1/completions", {"prompt": [[64] * 250] * 8, "best_of": 128}, "tokens of the prompts"),
    ],
)
def test_a_prompt_cannot_be_multiplied_without_bound(post, monkeypatch, path, body, message):
    if "best_of" in body:  # the tiny model's context is too short to reach the real limit
        monkeypatch.setattr(reply, "MAX_PROMPT_TOKENS", 255_999)
    response = post(path, **body, max_tokens=1)
    assert response.status_code == 400 and message in response.text
