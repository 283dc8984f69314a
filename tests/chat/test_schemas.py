"""Schemas that pydantic, zod and MCP servers write are served, and whatever is written under them is valid."""

import datetime
import enum
import json
import pathlib
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pytest
from llguidance import LLMatcher
from pydantic import AnyUrl, BaseModel, Field, SecretStr, TypeAdapter

from rayllm import RequestError
from rayllm.engine.inputs.schema import enforceable_schema
from tests.chat.writers import accepts, noise
from tests.checkpoints import make_tokenizer

TOKENIZER = make_tokenizer().backend_tokenizer


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


def of(kind):
    return TypeAdapter(kind).json_schema()


def text(**keywords):
    return {"type": "string", **keywords}


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
RECORD = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "additionalProperties": False}
NO_ADMIN = text(pattern="^(?!admin)[a-z]+$")
# Each with a value that must stay possible.
SERVED = {
    "set": (of(set[int]), [3]),
    "set of choices": (of(set[Color]), ["red", "blue"]),
    "keys of an enum": (of(dict[Color, bool]), {"blue": True}),
    "keys of a length": (of(dict[Annotated[str, Field(min_length=2, max_length=3)], bool]), {"ab": True}),
    "keys of a format": (of(dict[uuid.UUID, bool]), {}),
    "tagged union": (of(Annotated[Cat | Dog, Field(discriminator="kind")]), {"kind": "dog"}),
    "decimal": (of(Annotated[Decimal, Field(max_digits=5, decimal_places=2)]), 1.5),
    "formats": (of(tuple[pathlib.Path, bytes, SecretStr]), ["/a", "b", "c"]),
    "known formats": (of(tuple[datetime.date, AnyUrl]), ["2024-02-29", "https://a.example/b"]),
    "record": ({"type": "object", "propertyNames": text(), "additionalProperties": DIGIT}, {"a": 1}),
    "keys of a pattern": ({"type": "object", "propertyNames": text(pattern="^[ab]$")}, {"a": 1}),
    "optional": ({"anyOf": [{"not": {}}, DIGIT]}, 1),
    "not null": ({"not": {"type": "null"}, "enum": [None, 1]}, 1),
    "email": (text(format="email", pattern=r"^(?!\.)(?!.*\.\.)[a-c.]{1,5}@[a-c]\.[a-c]{2}$"), "a.b@c.ab"),
    "password": (text(pattern=r"^(?=.*\d)(?=.*[a-b])[a-d\d]{3}$"), "c1a"),
    "escaped bracket": (text(pattern=r"^\(?=\\b$"), "(=\\b"),
    "branch": ({"anyOf": [NO_ADMIN, DIGIT]}, 1),
    "optional property": (RECORD | {"properties": {"a": DIGIT, "user": NO_ADMIN}}, {"a": 1}),
    "largest float": ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 12.5),
    "dependent": (RECORD | {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}),
    "conditional": (RECORD | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 2}),
    "contains": ({"type": "array", "contains": DIGIT, "maxContains": 2}, [1, 2]),
    "unevaluated": ({"type": "object", "properties": {"a": DIGIT}, "unevaluatedProperties": False}, {"a": 1}),
    "keywords as keys": (RECORD | {"properties": {"title": DIGIT, "not": DIGIT}}, {"title": 1, "not": 2}),
}


@pytest.mark.parametrize(("schema", "value"), SERVED.values(), ids=SERVED)
def test_every_reply_is_valid_under_the_given_schema(schema, value):
    grammar = LLMatcher.grammar_from_json_schema(enforceable_schema(schema, "schema"))
    assert accepts(TOKENIZER, grammar, json.dumps(value))
    for seed in range(8):
        jsonschema.validate(json.loads(noise(TOKENIZER, grammar, seed)), schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (NO_ADMIN, "lookaround"),
        (RECORD | {"properties": {"user": NO_ADMIN}, "required": ["user"]}, "lookaround"),
        ({"anyOf": [NO_ADMIN]}, "no branch"),
        ({"type": "array", "uniqueItems": True, "minItems": 2}, "uniqueItems"),
        ({"not": DIGIT}, "not"),
        ({"properties": [1]}, "not a valid JSON schema"),
    ],
)
def test_what_is_left_is_refused_by_name(schema, cause):
    with pytest.raises(RequestError, match=f"^schema .*{cause}"):
        enforceable_schema(schema, "schema")
