import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from tests.references import generate, logprobs_of, model_of, tokenizer_of
from tests.servers import GPT2, SMOLLM2, wait_until

COUNT = "one, two, three, four,"


def complete(client, prompt=COUNT, model="gpt2", stream=False, **extra):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = client.completions.create(model=model, prompt=prompt, extra_body={"temperature": 0} | extra, **options)
    return list(reply) if stream else reply


def texts(chunks):
    return [choice.text for chunk in chunks for choice in chunk.choices]


def test_chat_gives_transformers_greedy_text_whole_and_streamed(client):
    messages = [{"role": "user", "content": "Name three rivers."}]
    tokenizer = tokenizer_of(SMOLLM2)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = tokenizer.decode(generate(SMOLLM2, prompt, 24)[0], skip_special_tokens=True)
    ask = {"model": "smollm2", "messages": messages, "temperature": 0, "max_completion_tokens": 24}
    whole = client.chat.completions.create(**ask)
    chunks = list(client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True}))
    assert whole.choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == expected
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[0].choices[0].delta.content
    assert chunks[-1].choices == [] and chunks[-1].usage.prompt_tokens == whole.usage.prompt_tokens == len(prompt)
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16


def test_five_streams_at_once_of_which_one_reads_slowly(client):
    def read(number):
        ask = {"model": "a/tiny", "prompt": f"client {number}", "seed": number, "max_tokens": 60}
        chunks = []
        for chunk in client.completions.create(
            **ask, stream=True, stream_options={"include_usage": True}, extra_body={"return_token_ids": True}
        ):
            chunks.append(chunk)
            time.sleep(0.02 * (number == 0))
        whole = client.completions.create(**ask)
        assert "".join(texts(chunks)) == whole.choices[0].text
        counted = sum(len(choice.token_ids) for chunk in chunks for choice in chunk.choices)
        assert counted == chunks[-1].usage.completion_tokens == whole.usage.completion_tokens

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(read, range(5)))


def test_a_prompt_past_the_context_is_a_400_before_any_event(client):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 128.*too long.*129") as caught:
        complete(client, [11] * 129, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_the_ends_of_the_context(client):
    assert complete(client, [11] * 127, max_tokens=50).usage.completion_tokens == 1
    scored = complete(client, [11] * 128, max_tokens=0, echo=True, logprobs=0)
    assert len(scored.choices[0].logprobs.token_logprobs) == 128


def test_a_character_of_two_tokens_is_sent_whole(client):
    chunks = complete(client, "😊" * 6, stream=True, max_tokens=4)
    assert "".join(texts(chunks)) == "😊😊"


def test_no_character_of_a_text_breaks_a_line_of_its_stream(http):
    breaks = "".join(character for character in map(chr, range(0x110000)) if character.splitlines() == [""])
    body = {"model": "a/tiny", "prompt": breaks, "stream": True, "max_tokens": 1}
    event = next(http.post("/v1/completions", json=body | {"echo": True}).iter_lines())
    assert json.loads(event.removeprefix("data: "))["choices"][0]["text"].startswith(breaks)
    (line,) = http.post("/generate", json=body).iter_lines()
    assert json.loads(line)["text"][0].startswith(breaks)


def test_stops(client):
    chunks = complete(client, stream=True, stop=["six, sev"])
    assert "".join(texts(chunks)) == " five, " and chunks[-2].choices[0].finish_reason == "stop"
    assert complete(client, stop=[","], min_tokens=5).choices[0].text == " five, six, seven"
    assert complete(client, stop=", s", include_stop_str_in_output=True).choices[0].text == " five, s"
    assert complete(client, stop_token_ids=[11]).choices[0].stop_reason == 11


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(client, stream):
    reply = complete(client, stream=stream, echo=True, logprobs=1, max_tokens=0)
    first, last = (reply[0], reply[-1]) if stream else (reply, reply)
    ids = tokenizer_of(GPT2).encode(COUNT)
    logprobs = first.choices[0].logprobs
    expected = logprobs_of(model_of(GPT2), ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert first.choices[0].text == COUNT and last.usage.completion_tokens == 0
    assert logprobs.token_logprobs[0] is None and logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    assert [
        COUNT[offset:].startswith(token) for offset, token in zip(logprobs.text_offset, logprobs.tokens, strict=True)
    ] == [True] * len(ids)


def test_a_prompt_scored_twice_in_chunks_with_the_cache_on(client):
    first, second = (
        complete(client, list(range(300, 400)), echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
        for _ in range(2)
    )
    assert len(first.token_logprobs) == 101 and first == second


def test_logprobs_are_strict_json(http):
    body = {"model": "gpt2", "prompt": COUNT, "top_k": 1, "logprobs": 5, "max_tokens": 3}
    reply = json.loads(http.post("/v1/completions", json=body).text, parse_constant=pytest.fail)
    for top in reply["choices"][0]["logprobs"]["top_logprobs"]:
        assert len(top) == 5 and min(top.values()) >= -9999


def test_chat_logprobs_have_the_bytes_of_the_text(client):
    messages = [{"role": "user", "content": "é"}]
    (choice,) = client.chat.completions.create(
        model="a/tiny",
        messages=messages,
        max_tokens=30,
        seed=1,
        logprobs=True,
        top_logprobs=2,
        extra_body={"ignore_eos": True, "skip_special_tokens": False},
    ).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_choices_differ_and_repeat_by_index(client):
    options = {"model": "a/tiny", "temperature": 1, "seed": 3, "max_tokens": 12}
    four, two = ([choice.text for choice in complete(client, n=n, **options).choices] for n in (4, 2))
    assert len(set(four)) == 4 and two == four[:2]
    several = complete(client, ["a", COUNT], n=2, **options).choices
    assert [choice.index for choice in several] == [0, 1, 2, 3] and [one.text for one in several[2:]] == two


def test_beams_and_best_of_stream_their_result(client):
    for options in ({"use_beam_search": True, "n": 2, "best_of": 3}, {"best_of": 3, "temperature": 1, "seed": 1}):
        options |= {"model": "a/tiny", "max_tokens": 6}
        assert texts(complete(client, stream=True, **options)) == texts([complete(client, **options)])


BAD = [
    *(("prompt", value) for value in ("", [], [[]], ["Hi", ""], [50257], [-1], [1.5], 7)),
    ("logit_bias", {"50257": 1}),
    ("logit_bias", {"x": 1}),
    ("logit_bias", {"1": "much"}),
    ("stop_token_ids", [50257]),
    ("allowed_token_ids", []),
    ("temperature", -1),
    ("top_p", "high"),
    ("n", 1280),
    ("stop", ["a"] * 2560),
    ("logprobs", 200),
    ("suffix", "text"),
    ("guided_regex", "("),
    ("guided_json", {"type": "array", "uniqueItems": True, "minItems": 2}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "string"}}}}),
]


def test_a_bad_request_names_its_field_and_no_other_notices(client, http):
    options = {"model": "a/tiny", "max_tokens": 300, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(complete, client, stream=True, **options)
        for field, value in BAD:
            response = http.post("/v1/completions", json={"model": "gpt2", "prompt": "Hi", field: value})
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (400, field), error
            assert error["type"] == "invalid_request_error"
            assert field in error["message"]
    assert "".join(texts(beside.result())) == complete(client, **options).choices[0].text


def test_two_constraints_are_refused(client):
    with pytest.raises(openai.BadRequestError, match="give one constraint"):
        complete(client, guided_regex="a", response_format={"type": "json_object"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_work(http, key, stream):
    def status():
        return next(model for model in http.get("/status").json()["models"] if model["name"] == "a/tiny")

    def load():
        model = status()
        return model["running"], model["waiting"], model["cache_usage"]

    wait_until(lambda: not any(load()), what="earlier work to end")
    before = status()["generated_tokens"]
    # 64 sequences run at once, so the others are queued.
    body = {"model": "a/tiny", "prompt": "a", "n": 70, "max_tokens": 30000, "ignore_eos": True, "stream": stream}
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with closing(HTTPConnection(http.base_url.host, http.base_url.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        wait_until(lambda: all(load()) and status()["generated_tokens"] > before, what="the work to begin")
    wait_until(lambda: not any(load()), what="the work to stop")
    assert status()["generated_tokens"] - before < body["n"] * body["max_tokens"]
