"""What a template writes for a turn is read back, however the text is cut, and the grammar lets a model write it."""

import json
import random
import re

import jsonschema
import pytest

from rayllm import RequestError
from rayllm.chat.markers import pieces
from rayllm.chat.parts import Call, as_message, continues
from rayllm.chat.template import describe_tool_calling
from rayllm.engine.inputs.schema import FORMATS
from tests.chat.templates import AS_JSON, NAME, OTHERS, TEMPLATES, call, chat, each_call, template, tool
from tests.chat.writers import accepts, noise

TEXT, INTEGER = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 99}
POINT = {"type": "object", "properties": {"x": INTEGER, "y": TEXT}, "required": ["x"], "additionalProperties": False}
PROPERTIES = {
    "code": TEXT,
    "digits": TEXT,
    "done": {"type": "boolean"},
    "limit": {"anyOf": [INTEGER, {"type": "null"}]},
    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
}
ARGUMENTS = {
    "code": "\n  if a < b: print(\"é} \\d\", '😀')\n\n",
    "digits": "007",
    "done": True,
    "limit": 12,
    "points": [{"x": 1, "y": "2"}, {"x": 3}],
}
USER = {"role": "user", "content": "Hi"}
EVERY_FORMAT = pytest.mark.parametrize("name", TEMPLATES)
BOTH_VOCABULARIES = pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "text"])


def tools(strict=False, **properties):
    edit = tool("edit", strict, ["code"], **PROPERTIES | properties)
    edit["function"]["parameters"]["$defs"] = {"point": POINT}
    return [edit, tool("edit_done", strict)]


def written(name, arguments=ARGUMENTS, first="edit"):
    """What the model writes for a thought, some words and two calls, as far as the template shows them."""
    calls = [call(first, arguments), call("edit_done", {}, "bcdefghij")][
        : 1 if name in ("bare json", "channels") else 2
    ]
    turn = {"role": "assistant", "content": "" if name == "channels" else "Let me see.", "tool_calls": calls}
    template = chat(name).request(tools=tools()).prompt.template
    prompt, whole = (
        template.render(template.repairs.apply(messages, every=True), None, prompt=len(messages) == 1)
        for messages in ([USER], [USER, turn | {"reasoning_content": "Hm, well."}])
    )
    return whole.removeprefix(prompt).removesuffix("</s>")


def read(request, *texts, finish_reason="stop"):
    reader, parts = request.reader(), []
    for number, text in enumerate(texts, 1):
        for part in reader.feed(text, finish_reason if number == len(texts) else None):
            if parts and continues(parts[-1], part):
                parts[-1].text += part.text
            else:
                parts.append(part)
    return [(part.name if isinstance(part, Call) else type(part).__name__, part.text) for part in parts]


def calls_in(parts):
    return [(name, json.loads(text)) for name, text in parts if name not in ("Content", "Reasoning")]


@EVERY_FORMAT
def test_a_turn_is_read_back(name):
    request, text = chat(name).request(tools=tools()), written(name)
    parts = read(request, text)
    assert calls_in(parts) == [("edit", ARGUMENTS), ("edit_done", {})][: 1 + ("edit_done" in text)]
    words = [(kind, said) for kind, said in [("Reasoning", "Hm, well."), ("Content", "Let me see.")] if said in text]
    assert [part for part in parts if part[0] in ("Content", "Reasoning")] == words
    assert read(request, *text) == parts


@EVERY_FORMAT
def test_a_string_streams_as_it_comes(name):
    text = written(name, {"code": "once upon a time"})
    parts = chat(name).request(tools=tools()).reader().feed(text[: text.index(" time")])
    assert parts[-1].text.endswith('"once upon a')


@EVERY_FORMAT
def test_any_cutting_of_any_output_reads_the_same_as_the_whole(name):
    request, text = chat(name).request(tools=tools()), written(name)
    words = [*pieces(text), *"{}[]\"'\\<", " " * 70, "\\u00e", "</think>"]
    for seed in range(150):
        rng, parts = random.Random(seed), pieces(text)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(parts) + 1)
            parts[at : at + rng.randrange(3)] = rng.choices(words, k=rng.randrange(3))
        output = "".join(parts)[: rng.choice([None, rng.randrange(len(text))])]
        cuts = sorted(rng.choices(range(len(output) + 1), k=rng.choice([1, 5, 100])))
        chunks = [output[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        reason = rng.choice(["stop", "length"])
        assert read(request, *chunks, finish_reason=reason) == read(request, output, finish_reason=reason), seed


@EVERY_FORMAT
def test_a_cut_call_says_so_and_leaves_no_markup(name):
    request, text = chat(name).request(tools=tools()), written(name, {"code": "abc", "limit": 12})
    ends = [end for _, end in chat(name).tokenizer.encode(text).offsets]
    for end in (end for end in ends if end > text.index("code")):
        reader = request.reader()
        message = as_message(reader.feed(text[:end], "length"))
        assert message["content"] in (None, "Let me see."), text[:end]
        if not reader.call_is_cut:
            assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"code": "abc", "limit": 12}
    assert not reader.call_is_cut


@EVERY_FORMAT
def test_text_that_only_looks_like_a_call_is_kept(name):
    request = chat(name).request(tools=tools())
    start = request.prompt.template.format.calls[0].start
    for text in [f"Use {pieces(start)[0]} [1, 2], then stop.", f"So {start}nothing", "a < b \n", "a <thin"]:
        assert read(request, "</think>" * (name == "xml") + text) == [("Content", text)]
    assert read(request, written(name) + "[1] see note")[-1] == ("Content", "[1] see note")


@EVERY_FORMAT
def test_what_the_reader_holds_back_stays_short(name):
    request, text = chat(name).request(tools=tools()), written(name, {"code": "abc"})
    for end in range(0, len(text), 7):
        for filler in " ", "\n", "a", "<":
            reader = request.reader()
            reader.feed(text[:end] + filler * 1000)
            assert len(reader.scanner.held) < 600


@EVERY_FORMAT
@BOTH_VOCABULARIES
def test_the_grammar_lets_a_model_write_its_own_format(name, tokens):
    text, model = written(name), chat(name, tokens)
    answer = {"channels": "<|channel|>final<|message|>", "xml": "</think>"}.get(name, "")
    for strict in False, True:
        grammar = model.request(tools=tools(strict)).params.guided_grammar
        assert accepts(model.tokenizer, grammar, text)
        assert accepts(model.tokenizer, grammar, answer + "Use `<tool_call>`." * tokens + ' <think> {"name": "Ada"}')
        assert accepts(model.tokenizer, grammar, written(name, {"code": "a", "limit": 100})) != strict
        # Nothing tells a bare call from JSON but its name.
        assert accepts(model.tokenizer, grammar, written(name, first="other")) == (name == "bare json")
    if "edit_done" in text:
        assert not accepts(model.tokenizer, grammar, text.replace("edit_done", "other"))
        assert not accepts(
            model.tokenizer, model.request(tools=tools(), parallel_tool_calls=False).params.guided_grammar, text
        )


@EVERY_FORMAT
@BOTH_VOCABULARIES
def test_noise_is_forced_into_valid_calls(name, tokens):
    short = {"code": TEXT | {"pattern": "^[a<]+$", "maxLength": 3}, "digits": {"enum": ["1", "12"]}}
    point = POINT | {"properties": {"x": INTEGER}}
    offered = tools(**short, points={"type": "array", "items": point, "maxItems": 2})
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in offered}
    model, counts = chat(name, tokens), set()
    for parallel in False, True:
        request = model.request(
            tools=offered, tool_choice="required", parallel_tool_calls=parallel, reasoning_effort="none"
        )
        for seed in range(6):
            text = noise(model.tokenizer, request.params.guided_grammar, seed)
            parts = read(request, text)
            assert len(calls_in(parts)) == len(parts) >= 1, text
            for called, arguments in calls_in(parts):
                jsonschema.validate(arguments, schemas[called] | {"additionalProperties": False})
            counts.add((parallel, len(parts) > 1))
    assert (True, True) in counts and (False, True) not in counts


def forced(name, offered):
    return chat(name).request(
        tools=[offered], tool_choice="required", parallel_tool_calls=False, reasoning_effort="none"
    )


def noisy_arguments(name, request, count=5):
    return [
        read(request, noise(chat(name).tokenizer, request.params.guided_grammar, seed))[0][1] for seed in range(count)
    ]


# For each format, a value that must stay possible and one that must not.
FORMATTED = {
    "date": ("2024-02-29", "2023-02-29"),
    "time": ("23:59:01.5+01:00", "24:00:00Z"),
    "date-time": ("2000-02-29T00:00:00Z", "2024-04-31T00:00:00Z"),
    "duration": ("P1DT2H30M", "PT"),
    "email": ("ada.l+x@mail.example", "ada@"),
    "hostname": ("a-1.example", "-a.example"),
    "ipv4": ("10.0.255.1", "10.0.256.1"),
    "ipv6": ("2001:db8::1", "1::2::3"),
    "uri": ("https://a.example:80/b%20c?d=1#e", "a.example/b c"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
}


@pytest.mark.parametrize("format", FORMATS)
def test_a_string_with_no_quotes_is_held_to_its_format(format):
    offered = tool("edit", True, ["code"], code=TEXT | {"format": format})
    for name in "xml", "raw quotes":
        grammar = chat(name).request(tools=[offered, tool("edit_done")]).params.guided_grammar
        taken = [accepts(chat(name).tokenizer, grammar, written(name, {"code": one})) for one in FORMATTED[format]]
        assert taken == [True, False]
    for arguments in noisy_arguments("xml", forced("xml", offered)):
        jsonschema.Draft202012Validator.FORMAT_CHECKER.check(json.loads(arguments)["code"], format)


PATCH = r"""
start: "*** Begin" LF hunk+ "end"i LF?  // a comment
?hunk: ("+" | "-") /(.*)/ LF -> line
    | "@" [INT] /\/{2}/ LF
%import common.LF
%import common.INT
"""


def custom(syntax, definition):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "edit", "format": grammar}}


@EVERY_FORMAT
def test_a_custom_tool_is_held_to_its_grammar(name):
    grammar = chat(name).request(tools=[custom("lark", PATCH), tool("edit_done")]).params.guided_grammar
    inputs = {"*** Begin\n+a's \"é\\\n@12//\nEnd\n": True, "*** Begin\nend": False, "*** Begin\na\nend": False}
    if name == "python":  # under a pattern, its strings are spelt as in JSON
        inputs = {"*** Begin\n+a's\nend": True, "*** Begin\n'\nend": False}
    assert {one: accepts(chat(name).tokenizer, grammar, written(name, {"input": one})) for one in inputs} == inputs
    for text in noisy_arguments(name, forced(name, custom("regex", r'^(a|")\n\d{2}$')), 2):
        assert re.fullmatch(r'(a|")\n\d{2}', text)


@pytest.mark.parametrize(
    ("definition", "right", "wrong"),
    [
        ('start: AB+ "c"\nAB.2: "a" "b"\n%ignore " "\n%ignore /,/', "ab ,abc", "a bc"),
        ('start: "a".."c" ~ 2', "ac", "ad"),
        ('start: ("-" | "\\u00e9") ~ 1..2', "-é", "---"),
    ],
)
def test_ignored_text_ranges_and_counts_in_a_custom_grammar(definition, right, wrong):
    grammar = chat("json").request(tools=[custom("lark", definition), tool("edit_done")]).params.guided_grammar
    taken = [accepts(chat("json").tokenizer, grammar, written("json", {"input": one})) for one in (right, wrong)]
    assert taken == [True, False]


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ('start: "(" start? ")"', "`start` is recursive"),
        ("start: OTHER", "`OTHER` is not defined"),
        ("start: /a", "`/a` is not closed"),
        ('start: "a"\n%declare B', "`%declare B` is not supported"),
        pytest.param("start: " + '"a"' * 20_000, "it has over 32768", id="long"),
    ],
)
def test_a_custom_grammar_that_cannot_be_enforced_is_refused(definition, cause):
    with pytest.raises(RequestError, match=f"'edit' cannot be enforced: {cause}"):
        chat("json").request(tools=[custom("lark", definition)])


@pytest.mark.parametrize(
    ("name", "spelling"),
    [("bare json", "[edit(code={})]"), ("only a list, unexplained", 'edit\n{{"code": {}}}')],
)
def test_a_strict_call_that_nothing_announces_obeys_its_schema(name, spelling):
    request = chat(name).request(tools=[tool("edit", strict=True, code={"type": "integer"}), tool("loose")])
    replies = {spelling.format(1): True, spelling.format('"a"'): False}
    replies |= dict.fromkeys(["[edit(), loose(a='b')]", "[loose( )]", "[edit( code = 1 )] Done."], True)
    replies |= dict.fromkeys(["[editor(1)] is text", "edit it", "edit\nit", "edit\n", "[edit]", "[1, 2]"], True)
    assert {one: accepts(chat(name).tokenizer, request.params.guided_grammar, one) for one in replies} == replies


@EVERY_FORMAT
@BOTH_VOCABULARIES
def test_a_format_binds_the_answer_and_a_call_may_come_instead(name, tokens):
    model = chat(name, tokens)
    schema = {"type": "object", "properties": {"name": TEXT}, "required": ["name"], "additionalProperties": False}
    request = model.request(tools=tools(), params={"guided_json": schema})
    grammar, format = request.params.guided_grammar, request.prompt.template.format
    thought = (format.think_start * (name != "xml") + "Hm." + format.think_end) * format.reasons
    answer = json.dumps({"name": "Ada"})
    assert accepts(model.tokenizer, grammar, thought + format.answer_start + answer)
    assert read(request, thought + format.answer_start + answer)[-1] == ("Content", answer)
    assert not accepts(model.tokenizer, grammar, thought + format.answer_start + "Ada")
    calling = written(name).replace("Let me see.", "")
    assert accepts(model.tokenizer, grammar, calling)
    assert calls_in(read(request, calling))[0] == ("edit", ARGUMENTS)


@pytest.mark.parametrize(
    "constraint", [{"guided_regex": r"a/\d"}, {"guided_choice": ["a/1"]}, {"guided_grammar": 'root ::= "a/" [0-9]'}]
)
@BOTH_VOCABULARIES
def test_every_constraint_binds_after_the_thought(constraint, tokens):
    opened, optional = chat("xml", tokens), chat("json", tokens)
    grammar = opened.request(params=constraint).params.guided_grammar
    assert accepts(opened.tokenizer, grammar, "So <tool_call>.\n</think>\n\na/1")
    assert not any(accepts(opened.tokenizer, grammar, text) for text in ("a/1", "Hm.</think>b"))
    grammar = optional.request(params=constraint).params.guided_grammar
    assert all(accepts(optional.tokenizer, grammar, text) for text in ("a/1", "<think>Hm.</think>a/1"))


def test_a_call_within_the_thought_is_only_thought():
    for tokens in True, False:
        model, draft = chat("json", tokens), '<tool_call>\n{"name": "other"'
        request = model.request(tools=tools())
        assert accepts(model.tokenizer, request.params.guided_grammar, f"<think>{draft}</think>No.")
        assert read(request, f"\n<think>{draft}</think>No.") == [("Reasoning", draft), ("Content", "No.")]


def test_a_string_may_hold_the_tokens_of_the_format():
    arguments = {"code": "<think> </tool_call> <tool_call>"}
    for name in "json", "xml":
        request, text = chat(name).request(tools=tools()), written(name, arguments)
        assert accepts(chat(name).tokenizer, request.params.guided_grammar, text)
        assert calls_in(read(request, text))[0] == ("edit", arguments)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json", '<tool_call>{"name":"edit","arguments":{"code":"a"}}</tool_call>\n'),
        ("json list", '[CALLS] [{"name": "edit", "arguments": {"code": "a"}}]'),
        ("xml", "</think><tool_call><function=edit><parameter=code>a</parameter></function></tool_call>"),
        ("bare json", '{"type": "function", "name": "edit", "parameters": {"code": "a"}}'),
        ("bare json", "[edit(code='a')]"),
        ("channels", '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"code":"a"}'),
        ("only a list", '<tool_call>\n{"name": "edit", "arguments": {"code": "a"}}\n</tool_call>'),
        ("only a list, unexplained", 'edit\n{"code": "a"}'),
        ("unreadable", '<tool_call>\n{"name": "edit", "arguments": {"code": "a"}}\n</tool_call>'),
    ],
)
def test_calls_as_models_write_them(name, text):
    request = chat(name).request(tools=tools())
    assert accepts(chat(name).tokenizer, request.params.guided_grammar, text)
    parts = read(request, text)
    assert len(parts) == 1 and calls_in(parts) == [("edit", {"code": "a"})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [TEXT, {"type": "number"}]}, "12", 12),
        ({"enum": ["true"]}, "true", "true"),
        ({"type": "boolean"}, "False", False),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({}, "[1]", [1]),
        (TEXT, "", ""),
        ({"$ref": "#/properties/code"}, "1", 1),
        ({"allOf": [{"$ref": "#/properties/code"}] * 30}, "1", 1),
        ({"type": 3, "anyOf": 4}, "a", "a"),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_schema(schema, text, value):
    request = chat("xml").request(tools=tools(code=schema))
    assert calls_in(read(request, written("xml", {"code": text})))[0] == ("edit", {"code": value})


def test_a_format_that_cannot_be_worked_out_is_reported_and_has_a_fallback(caplog):
    for name in "unreadable", "only a list, unexplained":
        assert describe_tool_calling(chat(name, False).encoder).startswith("warning: its chat template")
    assert len([record for record in caplog.records if "Tool calling with m" in record.message]) == 2
    assert "To call one, write:\n<tool_call>" in chat("unreadable").prompt([USER], tools=tools())
    assert "<function=NAME>" in describe_tool_calling(chat("xml").encoder)


def test_messages_with_recipients_are_read_without_a_written_description():
    thought = "{% if m.reasoning %} to=self<|body|>{{ m.reasoning }}<|more|>me{% endif %}"
    content = "{% if m.content %} to={{ 'aside' if m.tool_calls else 'user' }}<|body|>{{ m.content }}{% endif %}"
    calls = "{{ '<|more|>me' if m.content }}" + each_call(f" to={NAME}<|body|>{AS_JSON}", "<|more|>me")
    name = template(
        calls, thought, content="{% if m.role == 'assistant' %}" + content + "{% else %}{{ m.content }}{% endif %}"
    )
    request, text = chat(name).request(tools=tools()), written(name, {"code": "a"})
    expected = [("Reasoning", "Hm, well."), ("Content", "Let me see."), ("edit", '{"code": "a"}'), ("edit_done", "{}")]
    assert read(request, text) == expected and accepts(chat(name).tokenizer, request.params.guided_grammar, text)
    assert read(request, " to=user<|body|>Set to=5") == [("Content", "Set to=5")]


def test_a_response_template_says_what_the_chat_template_does_not():
    model = chat(OTHERS["only a list, unexplained"] + " ")
    fields = {"reasoning_content": {"open": "<a>", "close": "</a>"}}
    fields["tool_calls"] = {"open": "<b>", "close": "</b>", "content": "json"}
    model.encoder.tokenizer.config["response_template"] = {"fields": fields}
    parts = read(model.request(tools=tools()), '<a>Hm.</a><b>{"name": "edit_done", "arguments": {}}</b>')
    assert parts == [("Reasoning", "Hm."), ("edit_done", "{}")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": {"function": {"name": "other"}}}, "not among the tools"),
        ({"tools": [], "tool_choice": "required"}, "not among the tools"),
        ({"tools": [tool("a b")]}, "cannot have the name"),
        ({"tools": [tool("f", True, ["a"], a={"not": TEXT})]}, "^tools cannot be enforced.*not"),
        ({"tools": [tool("f", True, ["a"], a={"type": "text"})]}, "^tools cannot be enforced"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"tool": []}, "takes no tool"),
    ],
)
def test_refusals(options, message):
    for name in "json", "xml":
        with pytest.raises(RequestError, match=message):
            chat(name).request(**{"tools": tools()} | options)
