"""Turns a JSON schema into one that llguidance can enforce."""

from typing import Any

from rayllm.validation import nests_within, require

MAX_SCHEMA_DEPTH = 64
# A model that likes whitespace would otherwise write it for ever.
WHITESPACE = r"[ ]|\n[ \t]{0,20}"


def enforceable_schema(schema: Any, field: str) -> dict[str, Any]:
    """The schema with our options for llguidance. A client's own could switch enforcement off."""
    schema = {} if schema is True else schema
    require(isinstance(schema, dict), field, "must be a JSON schema, which is an object")
    require(nests_within(schema, MAX_SCHEMA_DEPTH), field, f"must nest at most {MAX_SCHEMA_DEPTH} levels deep")
    return {**schema, "x-guidance": {"whitespace_pattern": WHITESPACE}}
