"""`LLM.chat` takes the server's path, and the engine follows a thought through choices, logprobs and a resumption."""

import json

import pytest

from rayllm import RequestError, SamplingParams
from rayllm.chat.messages import read_conversation
from rayllm.chat.request import ChatRequest
from rayllm.engine.request import Progress
from tests.api.scripted import make_llm, writing, xml_call
from tests.chat.templates import OTHERS, TEMPLATES, tokenizer_for

ASK = [{"role": "user", "content": [{"type": "text", "text": "Tide"}, {"type": "text", "text": "now?"}]}]


def tide(port: str):
    """Tells the tide.

    Args:
        port: Where.
    """


def chat(llm, text, params=None, **options):
    force = writing(llm.llm_engine.tokenizer, text)
    params = SamplingParams(**{"temperature": 0, "max_tokens": 99, "logits_processors": [force]} | (params or {}))
    return llm.chat(ASK, params, use_tqdm=False, **options)[0]


def test_the_message_is_read(model):
    message = chat(model.llm, "Hm.</think>" + xml_call("tide", port="7"), tools=[tide]).outputs[0].message
    (call,) = message.pop("tool_calls")
    assert message == {"role": "assistant", "content": None, "reasoning_content": "Hm.", "reasoning": "Hm."}
    assert call["function"] == {"name": "tide", "arguments": '{"port": "7"}'}


def test_a_template_with_no_place_for_tools_gets_them_in_words(model):
    text = '<tool_call>{"name": "tide", "arguments": {}}</tool_call>'
    output = chat(model.llm, text, tools=[tide], chat_template=OTHERS["no tools"])
    assert "Tells the tide." in output.prompt and "Tide\nnow?" in output.prompt
    assert output.outputs[0].message["tool_calls"][0]["function"]["name"] == "tide"


def test_special_tokens_of_the_format_are_read_and_others_skipped(tmp_path):
    with make_llm(tmp_path, tokenizer_for(TEMPLATES["key and value"])) as llm:
        choice = chat(llm, "\n<|reason|>a\nb<|/reason|>c<|user|>d\ne", {"stop": "\n"}).outputs[0]
        assert (choice.message["reasoning"], choice.message["content"]) == ("a\nb", "cd")
        assert chat(llm, "\nab", {"stop": "a"}).outputs[0].message == {"role": "assistant", "content": "\n"}


def test_a_budget_with_choices_logprobs_and_a_schema(model):
    params = {"thinking_token_budget": 2, "n": 2, "logprobs": 1, "prompt_logprobs": 0, "guided_json": {"const": 3}}
    output = chat(model.llm, "aébc", params)
    assert len(output.prompt_logprobs) == len(output.prompt_token_ids)
    for choice in output.outputs:
        assert (choice.message["reasoning"], json.loads(choice.message["content"])) == ("aé", 3)
        assert len(choice.logprobs) == len(choice.token_ids)
    with pytest.raises(RequestError, match="thinking_token_budget needs a chat"):
        model.llm.generate("a", SamplingParams(thinking_token_budget=1))


def test_a_budget_closes_the_thought_of_each_beam(model):
    params = {"thinking_token_budget": 2, "use_beam_search": True, "n": 2, "guided_choice": ["Low", "High"]}
    choices = chat(model.llm, "abcd", params | {"logits_processors": None}).outputs
    closing = model.llm.llm_engine.tokenizer.encode("\n</think>", add_special_tokens=False)
    for choice in choices:
        assert choice.message["content"] in ("Low", "High") and choice.token_ids.index(closing[-1]) <= 6


def test_a_resumed_reply_goes_on_alike_from_any_token(model):
    engine = model.llm.llm_engine
    params = SamplingParams(
        temperature=0, thinking_token_budget=3, logits_processors=[writing(engine.tokenizer, "abcdeLow.")]
    )
    ready = ChatRequest(engine.input_processor, read_conversation(ASK), params)

    def run(resume):
        (request,) = engine.input_processor.make_requests({"a": ready.prompt.token_ids}, ready.params)
        request.resume, deltas = resume, []
        engine.output_processor.add(request)
        while engine.output_processor.requests:
            deltas += engine.output_processor.process(engine.core.step())
        return deltas

    whole = run([])
    for cut in range(1, len(whole)):
        sent = whole[:cut]
        tokens = [token for delta in sent for token in delta.token_ids]
        both = sent + run([Progress(tokens, sum(len(delta.text) for delta in sent))])
        assert "".join(delta.text for delta in both) == "abc\n</think>Low."
        assert sum(delta.reasoning_tokens for delta in both) == 5
