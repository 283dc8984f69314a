"""Tool calling and reasoning in each dialect, whole and streamed, as the providers' own clients read them."""

import json

import anthropic
import httpx
import openai
import pytest
from openai.types.responses import Response

from tests.api.scripted import xml_call

ASK = [{"role": "user", "content": "Tide?"}]
PORT = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
SCHEMA = {"type": "object", "properties": {"m": {"const": 3}}, "required": ["m"], "additionalProperties": False}
THOUGHT = "Hm.\n</think>\n\n"
THOUGHT_TOKENS = len("Hm.\n") + 1
TIDE = xml_call("tide", port="Cork", days=2)
ARGUMENTS = {"port": "Cork", "days": 2}


class Chat:
    """Each dialect gives a reply as its reasoning, text, calls, ending, and the tokens of its reasoning."""

    tools = ({"type": "function", "function": {"name": "tide", "parameters": PORT}},)
    endings = ("stop", "tool_calls", "length")
    off = ("reasoning_effort", "none")
    schema = ("response_format", {"type": "json_schema", "json_schema": {"name": "m", "schema": SCHEMA}})
    required = "required"

    def __init__(self, url):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def ask(self, stream, max_tokens=200, budget=None, stop=None, **fields):
        body = {"model": "scripted", "messages": ASK, "max_tokens": max_tokens}
        body["extra_body"] = {"thinking_token_budget": budget, "stop": stop, **fields}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self.client.chat.completions.create(
                **body, stream=True, stream_options={"include_usage": True}
            ):
                state.handle_chunk(chunk)
        reply = state.current_completion_snapshot if stream else self.client.chat.completions.create(**body)
        message = reply.choices[0].message.model_dump()
        assert message.get("reasoning") == message.get("reasoning_content")
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"] or ()]
        counted = reply.usage.completion_tokens_details.reasoning_tokens
        return message.get("reasoning", ""), message["content"] or "", calls, reply.choices[0].finish_reason, counted


class Responses(Chat):
    tools = ({"type": "function", "name": "tide", "parameters": PORT, "strict": False},)
    endings = ("completed", "completed", "incomplete")
    off = ("reasoning", {"effort": "none"})
    schema = ("text", {"format": {"type": "json_schema", "name": "m", "schema": SCHEMA}})

    def respond(self, stream, **fields):
        reply = self.client.responses.create(model="scripted", input=ASK, stream=stream, extra_body=fields)
        if not stream:
            return Response.model_validate(reply.to_dict())
        events = [*reply]
        reply = events[-1].response
        assert [event.item for event in events if event.type == "response.output_item.done"] == reply.output
        for index, item in enumerate(reply.output):
            streamed = "".join(one.delta for one in events if one.type.endswith(".delta") and one.output_index == index)
            whole = item.content[0].text if hasattr(item, "content") else getattr(item, "input", None) or item.arguments
            assert streamed == whole or item.type == "tool_search_call"
        return reply

    def ask(self, stream, max_tokens=200, budget=None, **fields):
        reply = self.respond(stream, max_output_tokens=max_tokens, thinking_token_budget=budget, **fields)
        assert [item.status for item in reply.output] == ["completed"] * (len(reply.output) - 1) + [reply.status]
        thought = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        calls = [(item.name, item.arguments) for item in reply.output if item.type == "function_call"]
        return thought, reply.output_text, calls, reply.status, reply.usage.output_tokens_details.reasoning_tokens


class Messages:
    tools = ({"name": "tide", "input_schema": PORT},)
    endings = ("end_turn", "tool_use", "max_tokens")
    off = ("thinking", {"type": "disabled"})
    schema = ("output_format", {"type": "json_schema", "schema": SCHEMA})

    def __init__(self, url):
        self.client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages
        self.required = {"type": "any"}

    def ask(self, stream, max_tokens=200, budget=None, stop=None, **fields):
        thinking = {"thinking": {"type": "enabled", "budget_tokens": budget}} if budget else {}
        body = {"model": "scripted", "messages": ASK, "max_tokens": max_tokens}
        body["extra_body"] = {"stop_sequences": stop, **thinking, **fields}
        if stream:
            with self.client.stream(**body) as events:
                counted = next(event.usage for event in events if event.type == "message_delta").output_tokens_details
                reply = events.get_final_message()
        else:
            reply = self.client.create(**body)
            counted = reply.usage.output_tokens_details
        assert all(block.signature for block in reply.content if block.type == "thinking")
        thought, text = ("".join(getattr(block, kind, "") for block in reply.content) for kind in ("thinking", "text"))
        calls = [(block.name, json.dumps(block.input)) for block in reply.content if block.type == "tool_use"]
        return thought, text, calls, reply.stop_reason, counted.thinking_tokens


@pytest.fixture(scope="module", params=[Chat, Responses, Messages])
def dialect(request, url):
    return request.param(url)


@pytest.fixture(scope="module")
def responses(url):
    return Responses(url)


@pytest.fixture(scope="module")
def post(url):
    with httpx.Client(base_url=url) as http:
        yield lambda path, **body: http.post(
            f"/v1/{path}", content=json.dumps(body), headers={"content-type": "application/json"}
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_words_and_calls(model, dialect, stream):
    model.follow(f"{THOUGHT}See.\n\n{TIDE}\n{xml_call('tide')}")
    calls = [("tide", json.dumps(ARGUMENTS)), ("tide", "{}")]
    assert dialect.ask(stream, tools=dialect.tools) == ("Hm.", "See.", calls, dialect.endings[1], THOUGHT_TOKENS)


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_call_says_so(model, dialect, stream):
    model.follow(THOUGHT + TIDE)
    _, text, calls, ending, _ = dialect.ask(stream, max_tokens=45, tools=dialect.tools)
    assert (text, [name for name, _ in calls], ending) == ("", ["tide"], dialect.endings[2])


def test_a_call_that_a_stop_string_cuts_is_not_passed_off_as_whole(model, url):
    model.follow(THOUGHT + TIDE)
    assert Chat(url).ask(False, tools=Chat.tools, stop=["rk"])[2:4] == ([("tide", '{"port": "Co')], "length")


def test_thinking_off(model, dialect):
    model.follow("Low.")
    assert dialect.ask(False, **dict([dialect.off])) == ("", "Low.", [], dialect.endings[0], 0)
    assert model.prompts[0].endswith("<think>\n\n</think>\n\n")


def test_a_budget_closes_the_thought(model, dialect):
    model.follow("abcdefLow.")  # the two tokens that close the thought take the place of `e` and `f`
    assert dialect.ask(True, budget=4, tools=dialect.tools) == ("abcd", "Low.", [], dialect.endings[0], 6)


def test_stop_strings_spare_the_thought(model, dialect):
    model.follow("A\n\nB.\n</think>\n\nLow\n\ntide.")
    assert dialect.ask(True, stop=["\n\n", "B"])[:2] == ("A\n\nB.", "Low")


def test_a_format_binds_after_the_thought_and_allows_a_call(model, dialect):
    fields = {"tools": dialect.tools} | dict([dialect.schema])
    model.follow(THOUGHT + '{"m": 4}')
    thought, text, *_ = dialect.ask(False, **fields)
    assert (thought, json.loads(text)) == ("Hm.", {"m": 3})
    model.follow(THOUGHT + TIDE)
    assert dialect.ask(False, **fields)[2] == [("tide", json.dumps(ARGUMENTS))]


def test_a_forced_call_comes_after_the_thought(model, dialect):
    model.follow("Hm.\n</think>" + xml_call("tide").replace("tide", "wind"))
    fields = {"tools": dialect.tools, "tool_choice": dialect.required} | dict([dialect.schema])
    assert dialect.ask(False, **fields)[:4] == ("Hm.", "", [("tide", "{}")], dialect.endings[1])


def test_each_dialect_replays_a_turn_alike(model, post):
    model.follow("a")
    call = {"id": "c1", "function": {"name": "tide", "arguments": json.dumps(ARGUMENTS)}}
    turn = {"role": "assistant", "reasoning": "Hm.", "content": "See.", "tool_calls": [call]}
    post("chat/completions", messages=[*ASK, turn, {"role": "tool", "tool_call_id": "c1", "content": "3 m"}])
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "See."}]},
        {"type": "function_call", "call_id": "c1", **call["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "3 m"},
    ]
    post("responses", input=[*ASK, *items])
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "See."},
        {"type": "tool_use", "id": "c1", "name": "tide", "input": ARGUMENTS},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "3 m"}]}
    post("messages", messages=[*ASK, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}])
    assert (
        model.prompts
        == [f"<|user|>Tide?</s><|assistant|><think>\n{THOUGHT}See.{TIDE}</s><|tool|>3 m</s><|assistant|><think>\n"] * 3
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_replayed_by_reference_is_the_whole_turn(model, url, post, stream):
    model.follow(f"{THOUGHT}See.{TIDE}")
    output = Responses(url).respond(stream, tools=Responses.tools).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "3 m"}
    model.follow("a")
    for spell in (
        lambda item: item.to_dict(),
        lambda item: {"type": "item_reference", "id": item.id},
        lambda item: {"id": item.id},
    ):
        post("responses", input=[*ASK, *map(spell, output), result])
    assert model.prompts == [model.prompts[0]] * 3 and f"{THOUGHT}See.{TIDE}" in model.prompts[0]


def test_each_dialect_prefills_a_thought(model, post):
    model.follow("m.</think>Low.")
    turn = {"role": "assistant", "content": "<think>H"}
    message = post("chat/completions", messages=[*ASK, turn], continue_final_message=True).json()["choices"][0][
        "message"
    ]
    assert (message["reasoning"], message["content"]) == ("m.", "Low.")
    assert [block["type"] for block in post("messages", messages=[*ASK, turn]).json()["content"]] == [
        "thinking",
        "text",
    ]
    post("responses", input=[*ASK, turn | {"status": "incomplete"}])
    assert model.prompts == ["<|user|>Tide?</s><|assistant|><think>H"] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespace_tools_beside_hosted_ones(model, responses, stream):
    patch = '+ "a\\b"\n+ é\n'
    tools = [
        {"type": "web_search"},
        {
            "type": "custom",
            "name": "edit",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.*/s"},
        },
        {"type": "namespace", "name": "sea", "description": "Sea data.", "tools": [*Responses.tools]},
    ]
    written = f"{xml_call('edit', input=patch)}\n{xml_call('sea__tide')}"
    model.follow(f"</think>{written}")
    edit, tide = responses.respond(stream, tools=tools).output
    assert (edit.type, edit.name, edit.input) == ("custom_tool_call", "edit", patch)
    assert (tide.type, tide.namespace, tide.name) == ("function_call", "sea", "tide")
    assert all(text in model.prompts[0] for text in ("start: /.*/s", "Sea data."))
    assert "web_search" not in model.prompts[0]
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in (edit, tide)]
    responses.respond(False, tools=tools, input=[*ASK, edit.to_dict(), tide.to_dict(), *results], max_output_tokens=1)
    assert f"{written}</s><|tool|>ok</s><|tool|>ok" in model.prompts[1]


def test_a_custom_tool_in_chat(model, post):
    model.follow("</think>" + xml_call("edit", input="a"))
    reply = post("chat/completions", messages=ASK, tools=[{"type": "custom", "custom": {"name": "edit"}}]).json()
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "edit", "input": "a"})


def test_allowed_tools_are_all_listed_and_only_some_called(model, url, responses):
    model.follow("</think>" + xml_call("tide"))
    wind = {"type": "function", "name": "wind", "parameters": PORT, "strict": False}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "wind"}]}
    assert responses.ask(False, tools=[*Responses.tools, wind], tool_choice=choice)[2] == [("wind", "{}")]
    nested = {"type": "function", "function": {"name": "wind"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [nested]}}
    assert Chat(url).ask(False, tools=[*Chat.tools, nested], tool_choice=choice)[2] == [("wind", "{}")]
    assert all('"tide"' in prompt for prompt in model.prompts)


def test_a_search_loads_a_deferred_tool_and_keeps_the_prefix_in_responses(model, responses):
    deferred = Responses.tools[0] | {"defer_loading": True}
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}, deferred]
    model.follow(lambda prompt: "</think>" + (TIDE if '"tide"' in prompt else xml_call("tool_search", query="sea")))
    (search,) = responses.respond(True, tools=tools).output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "sea"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [deferred]}
    assert responses.respond(False, tools=tools, input=[*ASK, search.to_dict(), found]).output[0].name == "tide"
    assert model.prompts[1].startswith(model.prompts[0].removesuffix("<think>\n"))
    assert responses.respond(False, tools=[{"type": "tool_search"}, deferred]).output[0].name == "tide"


def test_a_reference_loads_a_deferred_tool_and_keeps_the_prefix_in_messages(model, post):
    tools = [{"name": "find", "input_schema": {}}, Messages.tools[0] | {"defer_loading": True}]
    tools.append({"type": "web_search_20250305", "name": "web_search"})
    found = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "tool_reference", "tool_name": "tide"}]}
    search = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "find", "input": {}}]}
    added = {
        "role": "system",
        "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "tide"}}],
    }
    model.follow("</think>" + xml_call("tide"))
    histories = [], [search, {"role": "user", "content": [found]}], [added]
    names = [post("messages", messages=ASK + later, tools=tools).json()["content"][0]["name"] for later in histories]
    first, *later = model.prompts
    assert names == ["find", "tide", "tide"] and "tide" not in first and "web_search" not in first
    assert all(prompt.startswith(first.partition("<|assistant|>")[0]) and '"days"' in prompt for prompt in later)


def test_the_billing_header_of_claude_code_stays_out_of_the_prompt(model, post):
    model.follow("a")
    for nonce in "12":
        system = [f"x-anthropic-billing-header: cch={nonce};", "Be brief. " * 40]
        post("messages", system=[{"type": "text", "text": text} for text in system], messages=ASK)
    assert model.prompts[0] == model.prompts[1] and model.cached_shares[1] > 0.9


def test_half_of_a_surrogate_pair_is_served(model, post):
    model.follow("a")
    assert post("chat/completions", messages=[{"role": "user", "content": "\ud83d 😀 \\ud83d \ude00"}]).is_success
    assert "\ufffd 😀 \\ud83d \ufffd" in model.prompts[0]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("chat/completions", {"tools": [{"type": "function"}]}, "tools.0: needs `function`"),
        ("chat/completions", {"reasoning_effort": "much"}, "reasoning_effort"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("responses", {"input": [{"type": "compaction"}]}, "type 'compaction'"),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ("messages", {"tools": [{"name": "tide"}]}, "needs a name and an input_schema"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "not 'document'"),
        ("messages", {"output_format": {"type": "json_schema", "schema": {"type": "text"}}}, "output_format cannot"),
    ],
)
def test_refusals(post, path, fields, cause):
    reply = post(path, **{"messages": ASK, "input": ASK} | fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
