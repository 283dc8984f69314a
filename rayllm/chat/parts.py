"""What a reply to a conversation is made of."""

from dataclasses import dataclass, replace
from typing import Any

Json = dict[str, Any]


@dataclass
class Content:
    text: str


@dataclass
class Reasoning:
    text: str


@dataclass
class Call:
    """A stretch of a tool call's arguments. The first stretch has the id and the name."""

    text: str
    index: int
    id: str | None = None
    name: str | None = None


Part = Content | Reasoning | Call


def continues(earlier: Part, later: Part) -> bool:
    return type(earlier) is type(later) and not (isinstance(later, Call) and later.id)


def joined(parts: list[Part]) -> list[Part]:
    """Merges each part into the one that it continues."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and continues(runs[-1][0], part):
            runs[-1].append(part)
        elif part.text or isinstance(part, Call):
            runs.append([part])
    return [replace(run[0], text="".join(part.text for part in run)) for run in runs]
