"""The clients that people use."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tells the weather."}


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


class Forecast(BaseModel):
    """Tomorrow's weather."""

    place: Place
    sky: str = Field(max_length=12)
    degrees: int | None = Field(ge=-20, le=45)


def test_openai_parse(client):
    reply = client.chat.completions.parse(model="smollm2", messages=QUESTION, response_format=Forecast, temperature=0)
    assert reply.choices[0].message.parsed.place.city == "Paris"


def test_openai_tools_whole_streamed_and_replayed(client):
    ask = {
        "model": "smollm2",
        "temperature": 0,
        "tools": [{"type": "function", "function": WEATHER | {"parameters": PARAMETERS}}],
    }
    (choice,) = client.chat.completions.create(
        **ask, messages=QUESTION, tool_choice="required", parallel_tool_calls=False
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    named = {"type": "function", "function": {"name": "weather"}}
    chunks = client.chat.completions.create(**ask, messages=QUESTION, tool_choice=named, stream=True)
    deltas = [delta for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()]
    assert deltas[0].id and deltas[0].function.name == "weather" and not any(delta.id for delta in deltas[1:])
    assert "".join(delta.function.arguments for delta in deltas) == call.function.arguments

    for arguments in call.function.arguments, "null", "":
        call.function.arguments = arguments
        history = [
            *QUESTION,
            choice.message.model_dump(),
            {"role": "tool", "tool_call_id": call.id, "content": "sunny"},
        ]
        assert client.chat.completions.create(**ask, messages=history, max_tokens=2).usage.completion_tokens == 2


def test_openai_responses(client):
    ask = {
        "model": "smollm2",
        "input": "Say hello.",
        "instructions": "Be brief.",
        "temperature": 0,
        "max_output_tokens": 40,
    }
    whole = client.responses.create(**ask)
    with client.responses.stream(**ask) as stream:
        kinds = list(dict.fromkeys(event.type.removeprefix("response.") for event in stream))
        assert stream.get_final_response().output_text == whole.output_text != ""
    opening = ["created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"]
    assert kinds == [*opening, "output_text.done", "content_part.done", "output_item.done", "completed"]

    parsed = client.responses.parse(model="smollm2", input=QUESTION, text_format=Place, temperature=0)
    assert parsed.output_parsed.city == "Paris"
    offer = {"model": "smollm2", "temperature": 0, "tools": [{"type": "function", **WEATHER, "parameters": PARAMETERS}]}
    (call,) = client.responses.create(
        **offer, input=QUESTION, tool_choice={"type": "function", "name": "weather"}
    ).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    cut = client.responses.create(**offer, input=[*QUESTION, call, result], max_output_tokens=1)
    assert cut.status == "incomplete"
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(**ask, previous_response_id=whole.id)


def test_anthropic(url, key):
    messages = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0).messages
    prompt = {"model": "smollm2", "system": [{"type": "text", "text": "Be brief."}], "messages": QUESTION}
    ask = prompt | {"max_tokens": 30, "extra_body": {"temperature": 0}}
    whole = messages.create(**ask)
    counted = messages.count_tokens(**prompt).input_tokens
    assert counted == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    text, stop = whole.content[0].text, whole.content[0].text.split()[2]
    with messages.stream(**ask, stop_sequences=[stop]) as stream:
        cut = stream.get_final_message()
    assert cut.content[0].text == text[: text.index(stop)]
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", stop)

    tools = [WEATHER | {"input_schema": PARAMETERS}]
    with messages.stream(
        **ask | {"max_tokens": 60}, tools=tools, tool_choice={"type": "tool", "name": "weather"}
    ) as stream:
        called = stream.get_final_message()
    assert (called.stop_reason, called.content[0].input) == ("tool_use", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": called.content[0].id, "content": "sunny"}
    history = [*QUESTION, {"role": "assistant", "content": called.content}, {"role": "user", "content": [result]}]
    assert messages.create(model="smollm2", messages=history, tools=tools, max_tokens=1).stop_reason == "max_tokens"
    shaped = messages.create(
        **ask,
        output_config={"format": {"type": "json_schema", "schema": PARAMETERS | {"additionalProperties": False}}},
    )
    assert json.loads(shaped.content[0].text) == {"city": "Paris"}
    with pytest.raises(anthropic.NotFoundError) as caught:
        messages.create(**ask | {"model": "other"})
    assert caught.value.body["error"]["type"] == "not_found_error"


def test_langchain(url, key):
    @tool
    def weather(city: Literal["Paris", "Rome"]) -> str:
        """Tells the weather."""
        return f"It is sunny in {city}."

    model = ChatOpenAI(base_url=f"{url}/v1", api_key=key, model="smollm2", temperature=0)
    history = [HumanMessage(QUESTION[0]["content"])]
    for method in "json_schema", "function_calling":
        assert model.with_structured_output(Place, method=method).invoke(history).city == "Paris"
    history.append(model.bind_tools([weather], tool_choice="weather").invoke(history))
    history.append(weather.invoke(history[-1].tool_calls[0]))
    assert history[-1].content == "It is sunny in Paris."
    answer = model.bind_tools([weather]).invoke(history, max_tokens=20)
    assert answer.content or answer.tool_calls


def test_openai_responses_by_reference(client):
    def ask(*turns):
        return client.responses.create(model="smollm2", input=[*QUESTION, *turns], max_output_tokens=4, temperature=0)

    (item,) = ask().output
    reference = {"type": "item_reference", "id": item.id}
    counts = [ask(*turn, *QUESTION).usage.input_tokens for turn in ([reference], [item.to_dict()], [])]
    assert counts[0] == counts[1] > counts[2]
