"""Input far past a limit is refused, and what is within it is served."""

import json

import pytest

BEGINNING = '{"model": "a/tiny", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]'


def nested(depth, key=None):
    return (f'{{"{key}":' * depth + "{}" + "}" * depth) if key else "[" * depth + "]" * depth


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def chat(http, fields):
    """The fields are a dictionary, or text where Python would not write them."""
    rest = fields if isinstance(fields, str) else json.dumps(fields)[1:-1]
    headers = {"Content-Type": "application/json"}
    return http.post("/v1/chat/completions", content=f"{BEGINNING}, {rest}}}", headers=headers)


REFUSED = {
    "deep body": (lambda: f'"metadata": {nested(1000)}', "nests deeper"),
    "body too deep to parse": (lambda: f'"metadata": {nested(40_000)}', "nests deeper"),
    "arrays": (lambda: {"metadata": [[]] * 500_000}, "arrays and objects"),
    "arrays after a backslash": (lambda: {"user": "\\", "metadata": [[]] * 500_000}, "arrays and objects"),
    "keys": (lambda: {"metadata": dict.fromkeys(map(str, range(200_000)), 0)}, "75000 keys"),
    "values": (lambda: f'"metadata": [{"0," * 4_000_000}0]', "300000 values"),
    "NaN": (lambda: '"temperature": NaN', "not valid JSON"),
    "messages": (lambda: {"messages": [{"role": "user"}] * 10_001}, "from 1 to 10000"),
    "text": (lambda: {"messages": [{"role": "user", "content": "a b " * 2**20}]}, "over 262144 tokens"),
    "tools": (lambda: {"tools": [{"function": {"name": "f"}}] * 2560}, "tools must be at most 256"),
    "bad words": (lambda: {"bad_words": ["a"] * 10240}, "at most 1024"),
    "bad items": (lambda: {"stop_token_ids": [0.5] * 250_000}, "stop_token_ids.0"),
    "parameters times choices": (lambda: {"n": 128, "cache_salt": "a" * 2**21}, "at most 16 MiB"),
    "deep schema": (lambda: {"guided_json": nested(640, "items")}, "nest at most 64"),
    "long regex": (lambda: {"guided_regex": "a" * 2_600_000}, "characters"),
    "chain of references": (lambda: {"guided_json": chain(4000)}, "chain too deep"),
}
SERVED = {
    "brackets in a string": lambda: {"user": '"[' * 500_000},
    "repeated ids": lambda: {"n": 128, "stop_token_ids": [7] * 250_000},
    "huge repetitions": lambda: {"guided_regex": "(a{1000}){1000}{1000}b|(.*a.{900}){900}"},
    "short chain of references": lambda: {"guided_json": chain(50)},
}


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit(http, name):
    fields, message = REFUSED[name]
    response = chat(http, fields())
    assert response.status_code == 400 and message in response.text, response.text[:300]


@pytest.mark.parametrize("name", SERVED)
def test_within_the_limits(http, name):
    response = chat(http, SERVED[name]())
    assert response.is_success, response.text[:300]


def test_a_huge_body(http):
    response = chat(http, {"user": "a" * (80 << 20)})
    assert response.status_code == 413 and "8 MiB" in response.text


def test_too_many_prompts_or_tokens(http):
    assert "at most 1024 prompts" in http.post("/v1/completions", json={"prompt": ["a"] * 10240}).text
    assert "at most 262144" in http.post("/detokenize", json={"tokens": [7] * 270_000}).text
