import json
import re
from uuid import uuid4

import jsonschema
import pytest

from rayllm import LLM, RequestError, SamplingParams, StructuredOutputsParams
from tests.servers import SMOLLM2


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 20}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name={"type": "string"}, age={"type": "integer"}),
    record(ok={"type": "boolean"}, nothing={"type": "null"}),
    record(price={"type": "number", "minimum": 0.5, "maximum": 99.5}),
    record(even={"type": "integer", "multipleOf": 2, "exclusiveMinimum": 10, "maximum": 500}),
    record(colour={"enum": ["red", "green", None, 3]}, version={"const": "1.0"}),
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}),
    record(day={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}),
    record(word={"type": "string", "minLength": 3, "maxLength": 6}),
    record(either={"anyOf": [DIGIT, WORD, {"type": "null"}]}),
    record(person=record(home=record(city=WORD, floor=DIGIT))),
    record(ü=WORD, **{'a "quoted" key': DIGIT}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    {"type": "array", "items": record(x=DIGIT, y=DIGIT), "maxItems": 3},
    {"allOf": [{"type": "integer", "minimum": 100}, {"maximum": 120}]},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    {
        "$defs": {"link": record(value=DIGIT, next={"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]})},
        "$ref": "#/$defs/link",
    },
    record(a=DIGIT, b=WORD, c={"type": "boolean"}) | {"required": ["b"]},
    {
        "type": "object",
        "patternProperties": {"^k[0-9]$": DIGIT},
        "additionalProperties": False,
        "maxProperties": 3,
    },
]


def choices(llm, n=8, **params):
    return llm.generate("a", SamplingParams(n=n, seed=0, max_tokens=200, **params), use_tqdm=False)[0].outputs


def test_every_schema_holds_for_a_model_that_writes_noise(llm):
    for schema in SCHEMAS[1:]:
        ended = [choice for choice in choices(llm, 3, guided_json=schema) if choice.finish_reason == "stop"]
        assert ended, schema
        for choice in ended:
            jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.slow
def test_two_hundred_sampled_replies_of_a_real_model():
    asks = [
        [{"role": "user", "content": f"Write an example of this JSON schema: {json.dumps(schema)}"}]
        for schema in SCHEMAS
    ]
    params = [SamplingParams(n=10, seed=0, max_tokens=150, guided_json=schema) for schema in SCHEMAS]
    outputs = zip(SCHEMAS, LLM(SMOLLM2).chat(asks, params), strict=True)
    ended = [
        (schema, choice) for schema, output in outputs for choice in output.outputs if choice.finish_reason == "stop"
    ]
    print(f"{len(ended)} of 200 ended with stop")
    assert len(ended) >= 180
    for schema, choice in ended:
        jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"guided_regex": r"[0-9]{2}-(yes|no)"}, r"[0-9]{2}-(yes|no)"),
        ({"guided_choice": ["a|b", "é"]}, r"a\|b|é"),
        ({"guided_grammar": 'start: "(" ("x" | "y")~2 ")"'}, r"\([xy]{2}\)"),
        ({"guided_grammar": 'root ::= "<" [a-c] ">"'}, "<[a-c]>"),
        (
            {
                "structured_outputs": StructuredOutputsParams(choice=["up"]),
                "min_tokens": 9,
                "ignore_eos": True,
            },
            "up",
        ),
        ({"guided_choice": ["left", "right"], "use_beam_search": True}, "left|right"),
    ],
)
def test_the_other_constraints(llm, constraint, pattern):
    found = choices(llm, **constraint)
    assert found and all(re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop" for choice in found)


def test_whitespace_is_bounded(llm):
    pushed = dict.fromkeys(llm.get_tokenizer().encode("\n "), 100)
    for choice in choices(llm, guided_json=record(a=DIGIT), logit_bias=pushed):
        assert choice.finish_reason == "stop" and json.loads(choice.text).keys() == {"a"}


def test_a_client_cannot_switch_enforcement_off(llm):
    with pytest.raises(RequestError, match="uniqueItems"):
        choices(llm, guided_json={"type": "array", "uniqueItems": True, "minItems": 2, "x-guidance": {"lenient": True}})


def rules(name, joint, length):
    chain = (f"{name}{n} {joint} {name}{n + 1}" for n in range(length))
    return "\n".join([*chain, f'{name}{length} {joint} "x"'])


@pytest.mark.parametrize(
    "constraint",
    [
        {"guided_grammar": "start: a0\n" + rules("a", ":", 15000)},
        {"guided_grammar": "start: A0\n" + rules("A", ":", 15000)},
        {"guided_grammar": "root ::= a0\n" + rules("a", "::=", 13000)},
        {"guided_json": {"properties": {str(n): {} for n in range(20000)}}},
        {"guided_regex": "a?" * 100_000 + "b"},
        {"guided_grammar": f"start: /{'a?' * 100_000}b/ <|user|>"},
    ],
    ids=["rules", "terminals", "GBNF", "properties", "regex", "regex and a special token"],
)
def test_a_grammar_that_would_crash_or_hang_llguidance_is_refused(llm, constraint):
    with pytest.raises(RequestError, match="chain too deep, or it takes over 2 s"):
        choices(llm, **constraint)
    unseen = uuid4().hex  # so that it is tried, and not remembered
    assert choices(llm, 1, guided_choice=[unseen])[0].text == unseen
