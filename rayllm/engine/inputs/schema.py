"""Turns a JSON schema into one that llguidance can enforce.

Where llguidance lacks a keyword, a narrower schema stands in: every reply under it is valid under the given one.
"""

import json
import re
from contextlib import suppress
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from rayllm.errors import RequestError
from rayllm.validation import nests_within, require

Schema = dict[str, Any]

MAX_SCHEMA_DEPTH = 64
MAX_SET_CHOICES = 6  # every subset of them is spelt out
MAX_BOUND = 1e18  # llguidance has no pattern for the largest floats
# A model that likes whitespace would otherwise write it for ever.
WHITESPACE = r"[ ]|\n[ \t]{0,20}"

IGNORED = {"title", "description", "default", "examples", "$comment", "x-guidance"}
FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")

REGEX_ATOM = r"\\.|\[(?:\\.|[^\]\\]){0,256}+\]|[^()\\\[]"
LOOKAHEAD = re.compile(rf"\(\?([=!])((?:{REGEX_ATOM}|\((?:{REGEX_ATOM})*+\))*+)\)")
IRREGULAR = re.compile(r"(?:\\[^bB1-9]|\((?!\?<?[=!])|[^\\(])*+.")  # a lookaround, word boundary or backreference


class UnenforceableError(ValueError):
    """No narrower schema is known."""


def enforceable_schema(schema: Any, field: str) -> Schema:
    """The schema with our options for llguidance. A client's own could switch enforcement off."""
    schema = {} if schema is True else schema
    require(isinstance(schema, dict), field, "must be a JSON schema, which is an object")
    require(nests_within(schema, MAX_SCHEMA_DEPTH), field, f"must nest at most {MAX_SCHEMA_DEPTH} levels deep")
    try:
        narrowed = narrow(schema, schema)
    except UnenforceableError as error:
        raise RequestError(f"{field} cannot be enforced: {error}.", field) from None
    except (AttributeError, TypeError) as error:
        raise RequestError(f"{field} is not a valid JSON schema: {error}.", field) from None
    return {**narrowed, "x-guidance": {"whitespace_pattern": WHITESPACE}}


def resolve(schema: Any, root: Schema) -> Schema:
    """Follows a `$ref`. What is no schema allows anything."""
    if not isinstance(schema, dict):
        return {}
    if not isinstance(reference := schema.get("$ref"), str):
        return schema
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        members = {str(number): item for number, item in enumerate(target)} if isinstance(target, list) else target
        target = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    siblings = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
    return (target if isinstance(target, dict) else {}) | siblings


def narrow(given: Any, root: Schema) -> Any:
    if not isinstance(given, dict):
        return given
    schema = {keyword: value for keyword, value in given.items() if keyword not in IGNORED}
    narrow_logic(schema)
    narrow_object(schema, root)
    narrow_array(schema, root)
    narrow_scalar(schema)
    for keyword in ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "oneOf"):
        if part := schema.get(keyword):
            schema[keyword] = [narrow(one, root) for one in part] if isinstance(part, list) else narrow(part, root)
    for keyword in schema.keys() & {"$defs", "definitions", "patternProperties"}:
        # llguidance refuses what is left here, but only if it is used.
        schema[keyword] = {name: narrow_or(part, root, part) for name, part in schema[keyword].items()}
    if "properties" in schema:
        required = set(schema.get("required") or ())
        schema["properties"] = {
            key: narrow(part, root) if key in required else narrow_or(part, root, False)
            for key, part in schema["properties"].items()
        }
    if branches := schema.get("anyOf"):
        schema["anyOf"] = [narrow_or(branch, root, False) for branch in branches]
        if all(branch is False for branch in schema["anyOf"]):
            raise UnenforceableError(f"no branch of this anyOf can: {json.dumps(branches):.200}")
    return schema


def narrow_or(schema: Any, root: Schema, otherwise: Any) -> Any:
    with suppress(UnenforceableError):
        return narrow(schema, root)
    return otherwise


def add_conditions(schema: Schema, *conditions: Any) -> None:
    schema["allOf"] = [*schema.get("allOf", ()), *conditions]


def narrow_logic(schema: Schema) -> None:
    if "not" in schema:
        excluded = schema.pop("not")
        if excluded in ({}, True):  # zod's `never`, and its way to say that a value may be missing
            add_conditions(schema, False)
        elif excluded == {"type": "null"}:
            add_conditions(schema, {"type": ["string", "number", "boolean", "array", "object"]})
        else:
            raise UnenforceableError(f"it has `not`, with {json.dumps(excluded):.200}")
    condition, consequence, _ = (schema.pop(keyword, None) for keyword in ("if", "then", "else"))
    if condition is not None:
        add_conditions(schema, condition, True if consequence is None else consequence)
    # A tag that has a default may be left out, and then the branches overlap.
    if "oneOf" in schema and (tag := schema.pop("discriminator", {}).get("propertyName")):
        add_conditions(schema, {"anyOf": schema.pop("oneOf")}, {"required": [tag]})


def narrow_object(schema: Schema, root: Schema) -> None:
    for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
        if dependents := schema.pop(keyword, {}).values():
            add_conditions(schema, *({"required": one} if isinstance(one, list) else one for one in dependents))
    if "unevaluatedProperties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    names = resolve(schema.pop("propertyNames", {}), root)
    if not names.keys() - IGNORED - {"type"}:
        return
    values = schema.get("additionalProperties", True)
    if schema.keys() & {"properties", "patternProperties"}:
        raise UnenforceableError("it has propertyNames beside properties")
    schema["additionalProperties"] = False
    limits = names.keys() - IGNORED - {"type"} - ({"format"} if "pattern" in names else set())
    if limits in ({"enum"}, {"const"}):
        schema["properties"] = dict.fromkeys(names.get("enum") or [names.get("const")], values)
    elif limits == {"pattern"}:
        schema["patternProperties"] = {names["pattern"]: values}
    elif limits == {"format"}:  # an annotation, by the standard
        schema["additionalProperties"] = values
    elif limits <= {"minLength", "maxLength"}:
        schema["patternProperties"] = {f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": values}
    else:
        raise UnenforceableError(f"it has propertyNames, with {json.dumps(names):.200}")


def narrow_array(schema: Schema, root: Schema) -> None:
    contained, min_items, max_items = (
        schema.pop(keyword, None) for keyword in ("contains", "minContains", "maxContains")
    )
    if contained is not None:
        every_item = {"items": contained, "minItems": 1 if min_items is None else min_items}
        add_conditions(schema, every_item | ({} if max_items is None else {"maxItems": max_items}))
    if not schema.pop("uniqueItems", False):
        return
    choices = {json.dumps(choice): choice for choice in resolve(schema.get("items"), root).get("enum", ())}
    if 0 < len(choices) <= MAX_SET_CHOICES:
        subsets = (subset for size in range(len(choices) + 1) for subset in combinations(choices.values(), size))
        add_conditions(schema, {"enum": [*map(list, subsets)]})
    elif schema.get("minItems", 0) <= 1:
        schema["maxItems"] = min(schema.get("maxItems", 1), 1)
    else:
        raise UnenforceableError("it has uniqueItems, and needs several items out of many")


def narrow_scalar(schema: Schema) -> None:
    if schema.get("format") not in FORMATS:  # an annotation, by the standard
        schema.pop("format", None)
    for keyword in schema.keys() & {"minimum", "exclusiveMinimum"}:
        schema[keyword] = max(schema[keyword], -MAX_BOUND)
    for keyword in schema.keys() & {"maximum", "exclusiveMaximum"}:
        schema[keyword] = min(schema[keyword], MAX_BOUND)
    if IRREGULAR.match(schema.get("pattern", "")):
        schema["pattern"], *others = regular_patterns(schema["pattern"], "format" in schema)
        if others:
            add_conditions(schema, *({"pattern": other} for other in others))


def regular_patterns(pattern: str, has_format: bool) -> list[str]:
    """Patterns without lookaheads, to be met together.

    Beside a format, as zod writes emails and durations, the lookaheads rule out only what the format does.
    """
    patterns, position = [], 1
    while pattern[0] == "^" and (ahead := LOOKAHEAD.match(pattern, position)) and ahead[1] == "=":
        patterns.append(f"^(?:{ahead[2]})")
        position = ahead.end()
    rest = pattern[0] + pattern[position:]
    patterns.append(LOOKAHEAD.sub("", rest) if has_format else rest)
    if any(map(IRREGULAR.match, patterns)):
        raise UnenforceableError(f"this pattern has a lookaround, word boundary or backreference: {pattern:.200}")
    return patterns
