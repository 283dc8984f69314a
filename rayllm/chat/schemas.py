"""What a tool's schema says of a value, for the formats whose arguments are not JSON.

A schema that is not enforced has not been checked either, so these take any input, and bound their work.
"""

from typing import Any

from rayllm.chat.parts import Json
from rayllm.engine.inputs.schema import resolve

MAX_BRANCHES = 64
MAX_WORK = 10_000  # keywords and properties, since references can unfold a small schema into a huge one
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def branches(schema: Any, root: Json) -> list[Json]:
    """The schema as alternatives that each have one `type`, or none if they allow anything."""
    found: list[Json] = []
    pending, work = [[schema]], 0  # each a list of schemas that must all hold
    while pending and len(found) < MAX_BRANCHES:
        parts = [resolve(part, root) for part in pending.pop()[:MAX_BRANCHES]]
        work += sum(
            1 + len(value) if isinstance(value, list | dict) else 1 for part in parts for value in part.values()
        )
        if work > MAX_WORK:
            return found or by_type(parts[0])
        whole = merged(parts)
        keyword = next((name for name in ("allOf", "anyOf", "oneOf") if isinstance(whole.get(name), list)), None)
        if keyword == "allOf":
            pending.append([whole, *whole.pop(keyword)])
        elif keyword:
            pending += ([whole, part] for part in reversed(whole.pop(keyword)) if part is not False)
        elif isinstance(whole.get("$ref"), str):
            pending.append([whole])
        else:
            found += by_type(whole)
    return found[:MAX_BRANCHES] or [{}]


def by_type(schema: Json) -> list[Json]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values:
        kinds = dict.fromkeys(map(type, values))
        return [{"type": JSON_TYPES.get(kind), "enum": [one for one in values if type(one) is kind]} for kind in kinds]
    names = schema.get("type") or ("object" if "properties" in schema else None)
    listed = names[: len(JSON_TYPES)] if isinstance(names, list) else [names]
    return [schema | {"type": name if isinstance(name, str) else None} for name in listed]


def merged(schemas: list[Json]) -> Json:
    whole: Json = {}
    for schema in schemas:
        for keyword, value in schema.items():
            earlier = whole.get(keyword)
            if keyword == "properties" and isinstance(earlier, dict) and isinstance(value, dict):
                value = earlier | {
                    key: {"allOf": [earlier[key], one]} if key in earlier else one for key, one in value.items()
                }
            elif keyword in ("required", "allOf") and isinstance(earlier, list) and isinstance(value, list):
                value = earlier + value
            whole[keyword] = value
    return whole


def member_branches(parents: list[Json], key: str, root: Json) -> list[Json]:
    """The alternatives for a property of an object, or for an item of a list."""
    found = []
    for parent in parents:
        properties = parent.get("properties")
        others = parent.get("items" if parent.get("type") == "array" else "additionalProperties")
        schema = properties.get(key, others) if isinstance(properties, dict) else others
        if isinstance(schema, dict):
            found += branches(schema, root)
    return found[:MAX_BRANCHES]


def simplified(schema: Any, root: Json, depth: int) -> Json:
    """For a template that fails unless each value has one plain type and a description."""
    choices = branches(schema, root)
    first: Json = next((choice for choice in choices if choice.get("type") not in (None, "null")), {"type": "string"})
    plain = {"type": first["type"], "description": str(resolve(schema, root).get("description", ""))}
    plain |= {keyword: first[keyword] for keyword in ("enum", "required") if isinstance(first.get(keyword), list)}
    if first["type"] == "array":
        return plain | {"items": simplified(first.get("items") if depth >= 0 else None, root, depth - 1)}
    if first["type"] == "object":
        listed = first["properties"] if depth > 0 and isinstance(first.get("properties"), dict) else {}
        properties = {key: simplified(value, root, depth - 1) for key, value in listed.items()}
        return {"required": [], **plain, "properties": properties}
    return plain
