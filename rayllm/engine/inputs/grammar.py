"""Turns a request's constraint into a grammar for llguidance, and refuses one that cannot be enforced."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

from rayllm.engine.inputs.grammar_sandbox import GrammarSandbox
from rayllm.engine.inputs.schema import enforceable_schema
from rayllm.engine.params import SamplingParams
from rayllm.errors import RequestError
from rayllm.validation import check_text, is_list, require

MAX_GRAMMAR_CHARACTERS = 2**18
SMALL_GRAMMAR_CHARACTERS = 2**13
KINDS = ("json", "regex", "choice", "grammar")

Prepared = TypeVar("Prepared")

sandbox = GrammarSandbox()
try_small, try_large = lru_cache(1024)(sandbox.run), lru_cache(16)(sandbox.run)
grammar_threads = ThreadPoolExecutor(thread_name_prefix="grammar")


def try_grammar(kind: str, text: str) -> str:
    """Remembers many small grammars and few large ones, which bounds the bytes."""
    return (try_small if len(text) <= SMALL_GRAMMAR_CHARACTERS else try_large)(kind, text)


async def prepare_in_thread(prepare: Callable[..., Prepared], *arguments: Any, constrained: bool) -> Prepared:
    """A grammar can hold its thread for seconds, so requests that may have one queue apart from the rest."""
    return await asyncio.get_running_loop().run_in_executor(
        grammar_threads if constrained else None, prepare, *arguments
    )


def constraints_of(params: SamplingParams) -> list[tuple[str, Any]]:
    given = [(kind, getattr(params, f"guided_{kind}")) for kind in KINDS]
    for group in filter(None, (params.structured_outputs, params.guided_decoding)):
        given += [(kind, getattr(group, kind)) for kind in KINDS]
        given.append(("json", {"type": "object"} if group.json_object else None))
    return [(kind, value) for kind, value in given if value is not None]


def compile_grammar(params: SamplingParams) -> str | None:
    """Gives the checked grammar of the one constraint in the parameters, if there is one."""
    constraints = constraints_of(params)
    if not constraints:
        return None
    kind, value = constraints[-1]
    field = f"guided_{kind}"
    if len(constraints) > 1:
        other = f"guided_{constraints[0][0]}"
        raise RequestError(f"{field} cannot be combined with {other}: give one constraint.", field)
    try:
        return try_grammar(*spell(kind, value, field))
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"{field} cannot be enforced: {error}", field) from None


def spell(kind: str, value: Any, field: str) -> tuple[str, str]:
    """The constraint as text, after llguidance's name for the format of that."""
    if kind == "choice":
        require(is_list(value) and len(value), field, "must be a list of one string or more")
        value = json.dumps([check_text(choice, field) for choice in value])
    elif kind == "json" and not isinstance(value, str):
        value = json.dumps(value.model_json_schema() if hasattr(value, "model_json_schema") else value)
    short = len(check_text(value, field)) <= MAX_GRAMMAR_CHARACTERS
    require(short, field, f"must be at most {MAX_GRAMMAR_CHARACTERS} characters long")
    if kind == "json":
        schema = enforceable_schema(json.loads(value), field)
        return "llguidance", json.dumps({"grammars": [{"json_schema": schema}]})
    return kind, value
