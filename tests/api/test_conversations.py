"""Each kind of template gets its tools, and a model that writes noise is forced to call them rightly."""

import json
from types import SimpleNamespace

import jsonschema
import pytest
from tokenizers import Tokenizer

from rayllm import LLM, RequestError, SamplingParams
from rayllm.api.chat_reply import ChatReply
from rayllm.api.model import Target
from rayllm.chat.conversation import Conversation
from rayllm.chat.messages import replayed_call
from rayllm.chat.tools import Tool
from rayllm.engine.request import Delta
from tests.checkpoints import CHAT_TEMPLATE, VOCAB_SIZE, make_checkpoint

TAGS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]"]
CALLS = (
    "{% for m in messages %}{% for c in m.tool_calls %}"
    "{{ c.id }} {{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
)
NATIVE = "{{ tools | tojson }}" + CALLS + CHAT_TEMPLATE
TEMPLATES = {
    "<tool_call>\n{": "{# <tool_call> #}" + NATIVE,
    "[TOOL_CALLS][{": "{# [TOOL_CALLS] #}" + NATIVE,
    '{"name"': "{# <|start_header_id|> #}" + NATIVE,
    "<tool_call>": CHAT_TEMPLATE,
}
DIGIT = {
    "$defs": {"d": {"type": "integer", "minimum": 0, "maximum": 9}},
    "properties": {"n": {"$ref": "#/$defs/d"}},
    "required": ["n"],
}
TOOLS = [Tool("count", "Counts sheep.", DIGIT), Tool("rest")]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = make_checkpoint(
        tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE + len(TAGS), max_position_embeddings=2048
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def prepare(llm, conversation, **params):
    target = Target(
        "m", SimpleNamespace(input_processor=llm.llm_engine.input_processor, adapters={}), logs_prompts=False
    )
    return ChatReply(target, "", conversation, SamplingParams(max_tokens=900, seed=0, **params), stream=False)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("opening", TEMPLATES)
def test_a_required_call(folder, opening, parallel):
    llm = LLM(folder, device="cpu", chat_template=TEMPLATES[opening])
    reply = prepare(llm, Conversation(HELLO, TOOLS, "required", parallel_calls=parallel), n=6)
    engine = llm.llm_engine
    assert "Counts sheep." in engine.tokenizer.decode(reply.requests[0].prompt_token_ids)
    engine.start(reply.requests[0], None)
    while engine.has_unfinished_requests():
        outputs = engine.step()
    counts = []
    for choice in outputs[0].outputs:
        calls = reply.read(Delta("", choice.index, choice.text, [], choice.finish_reason))
        assert choice.text.startswith(opening) and choice.finish_reason == "stop"
        for call in calls:
            jsonschema.validate(json.loads(call.text), DIGIT if call.name == "count" else {"const": {}})
        counts.append(len(calls))
    assert min(counts) >= 1 and (max(counts) > 1) == parallel


@pytest.mark.parametrize("arguments", ["null", "", None, "[1]"])
@pytest.mark.parametrize("template", [TEMPLATES["[TOOL_CALLS][{"], CHAT_TEMPLATE], ids=["native", "generic"])
def test_the_template_sees_replayed_arguments_as_an_object(folder, template, arguments):
    input_processor = LLM(folder, device="cpu", chat_template=template).llm_engine.input_processor
    called = {"role": "assistant", "content": "", "tool_calls": [replayed_call("call_1", "rest", arguments)]}
    prompt, _ = Conversation([*HELLO, called, {"role": "tool", "content": "rested"}], TOOLS, "none").encode(
        input_processor
    )
    text = input_processor.tokenizer.decode(prompt)
    assert " {}" in text and "rested" in text and "Counts sheep" not in text and "call_1" not in text


def test_refusals(folder):
    llm = LLM(folder, device="cpu")
    with pytest.raises(RequestError, match="not among the tools"):
        prepare(llm, Conversation(HELLO, TOOLS, "named", "other"))
    with pytest.raises(RequestError, match="another constraint"):
        prepare(llm, Conversation(HELLO, TOOLS, "required"), guided_regex="a")
    with pytest.raises(RequestError, match=r"^tools cannot be enforced.*not"):
        prepare(llm, Conversation(HELLO, [Tool("f", "", {"not": {"type": "string"}})], "required"))
