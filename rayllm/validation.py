"""Checks of the values in a request. Each failure is a `RequestError` that names the field."""

from collections.abc import Collection
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

from rayllm.errors import RequestError


def require(condition: object, field: str, complaint: str) -> None:
    if not condition:
        raise RequestError(f"{field} {complaint}.", field)


def is_list(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | dict)


def nests_within(value: Any, depth: int) -> bool:
    """Whether the lists and dictionaries in the value, itself included, go at most so deep."""
    level: list[Any] = [[value]]
    for _ in range(depth + 1):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return not level


def check_number(value: Any, field: str, kind: type, low: float, high: float) -> Any:
    abstract, noun = (Integral, "an integer") if kind is int else (Real, "a number")
    is_number = isinstance(value, abstract) and not isinstance(value, bool)
    require(is_number, field, f"must be {noun}, not {type(value).__name__}")
    require(low <= value <= high, field, f"must be from {low} to {high}")  # NaN fails this too
    return kind(value)


def check_text(text: Any, field: str) -> str:
    require(isinstance(text, str), field, f"must be text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        found = brief(text[error.start])
        raise RequestError(f"{field} is not valid Unicode: it holds {found}.", field) from None
    return text


def check_token_ids(token_ids: Any, field: str, vocab_size: int) -> list[int]:
    """Gives a copy that holds plain integers."""
    require(is_list(token_ids), field, "must be a list of token ids")
    plain = token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids)
    kinds = set(map(type, plain))
    if kinds - {int}:
        integral = all(issubclass(kind, Integral) and kind is not bool for kind in kinds)
        require(integral, field, "must hold token ids, which are integers")
        plain = list(map(int, plain))
    known = not plain or (min(plain) >= 0 and max(plain) < vocab_size)
    require(known, field, f"holds a token id outside the vocabulary, which is 0 to {vocab_size - 1}")
    return plain
