"""Every route, field and metric in the manual of 0.1.0. Change this only with an upgrade step in CHANGELOG.md."""

import pytest

HELLO = [{"role": "user", "content": "Hello"}]
SEVEN = {"const": 7}
A = 64  # the token of "a"
# A bias makes the model write "a" until the stop string ends it.
SAMPLING = {
    "model": "a/tiny", "stream": False, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.01, "seed": 1,
    "presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "logit_bias": {A: 100},
    "allowed_token_ids": [A, A + 1, A + 2], "bad_words": ["b"], "min_tokens": 1, "stop": ["aaa"],
    "stop_token_ids": [A + 2], "ignore_eos": True, "include_stop_str_in_output": True, "skip_special_tokens": False,
    "truncate_prompt_tokens": 4, "cache_salt": "mine",
}  # fmt: skip
CHOICES = {"max_tokens": 8, "n": 1, "best_of": 2, "use_beam_search": False, "length_penalty": 1, "early_stopping": True}
OPENAI = CHOICES | {
    "response_format": {"type": "text"}, "prompt_logprobs": 1, "return_token_ids": True,
    "return_tokens_as_token_ids": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}  # fmt: skip
TOOLS = {"tools": [], "tool_choice": "none", "parallel_tool_calls": False}
ROUTES = {
    "/v1/chat/completions": OPENAI | TOOLS | {
        "messages": HELLO, "max_completion_tokens": 8, "logprobs": True, "top_logprobs": 1,
        "add_generation_prompt": True, "continue_final_message": False, "chat_template_kwargs": {"unused": 1},
    },
    "/v1/completions": OPENAI | {
        "prompt": ["Hello"], "echo": False, "logprobs": 1, "add_special_tokens": False, "detokenize": True,
    },
    "/v1/responses": TOOLS | {
        "input": "Hello", "instructions": "Be brief.", "max_output_tokens": 8, "text": {"format": {"type": "text"}},
    },
    "/v1/messages": {
        "messages": HELLO, "system": "Be brief.", "max_tokens": 8, "stop_sequences": ["aaa"], "tools": [],
        "tool_choice": {"type": "none"},
    },
    "/generate": CHOICES | {"prompt": "Hello"},
}  # fmt: skip
METRICS = """prompt_tokens_total generation_tokens_total request_success_total resumed_streams_total
    prefix_cache_queries_total prefix_cache_hits_total num_preemptions_total spec_decode_num_draft_tokens_total
    spec_decode_num_accepted_tokens_total num_requests_running num_requests_waiting kv_cache_usage_perc
    time_to_first_token_seconds_count time_per_output_token_seconds_count request_queue_time_seconds_count
    e2e_request_latency_seconds_count"""


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_of_a_route(http, path):
    response = http.post(path, json=SAMPLING | ROUTES[path])
    assert response.is_success and ('"Helloaaa"' if path == "/generate" else '"aaa"') in response.text, response.text


@pytest.mark.parametrize(
    ("path", "constraint"),
    [
        ("/v1/completions", {"guided_json": SEVEN}),
        ("/v1/completions", {"guided_regex": "7"}),
        ("/v1/completions", {"guided_choice": ["7"]}),
        ("/v1/completions", {"guided_grammar": 'start: "7"'}),
        ("/v1/completions", {"structured_outputs": {"json": SEVEN}}),
        ("/v1/chat/completions", {"response_format": {"type": "json_schema", "json_schema": {"schema": SEVEN}}}),
        ("/v1/responses", {"text": {"format": {"type": "json_schema", "schema": SEVEN}}}),
        ("/v1/messages", {"output_config": {"format": {"type": "json_schema", "schema": SEVEN}}}),
    ],
)
def test_structured_outputs(http, path, constraint):
    prompt = {"input": "Hello"} if path == "/v1/responses" else {"prompt": "Hello", "messages": HELLO}
    assert '"7"' in http.post(path, json={"model": "a/tiny", "max_tokens": 8} | prompt | constraint).text


def test_the_routes_that_generate_nothing(http):
    def post(path, **fields):
        return http.post(path, json={"model": "a/tiny"} | fields).json()

    tokenized = post("/tokenize", prompt="ab", add_special_tokens=False, return_token_strs=True)
    assert tokenized["token_strs"] == ["a", "b"] and post("/detokenize", tokens=tokenized["tokens"])["prompt"] == "ab"
    count = post("/v1/messages/count_tokens", messages=HELLO)["input_tokens"]
    assert count == len(post("/tokenize", messages=HELLO)["tokens"])
    assert {"eos_token", "chat_template"} <= http.get("/tokenizer_info").json().keys()
    card = http.get("/v1/models/tuned").json()
    assert (card["parent"], card["max_model_len"]) == ("a/tiny", 32768)
    assert card in http.get("/v1/models").json()["data"]
    assert all(http.get(path).is_success for path in ("/health", "/status", "/version", "/openapi.json", "/"))
    metrics = http.get("/metrics").text
    assert [name for name in METRICS.split() if f'rayllm:{name}{{model_name="a/tiny"}}' not in metrics] == []
