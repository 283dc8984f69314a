"""vLLM's way to carry the arguments of `LLM`: a dataclass with a field for each."""

import json
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields, make_dataclass
from typing import Any, Self, get_args

from rayllm.compat import NEEDLESS
from rayllm.config import EngineConfig

NAMES = ["model", "served_model_name", *EngineConfig.model_fields | NEEDLESS]

Fields: Any = make_dataclass("Fields", [(name, Any, None) for name in NAMES], repr=False)  # no token in a log


class EngineArgs(Fields):
    """None leaves a setting at its default. The engine checks the values."""

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        for name in NAMES:
            flag = f"--{name.replace('_', '-')}"
            if is_switch(name):
                parser.add_argument(flag, action=BooleanOptionalAction)
            else:
                parser.add_argument(flag, type=json_or_text)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        return cls(**{field.name: getattr(args, field.name, None) for field in fields(cls)})


AsyncEngineArgs = EngineArgs


def is_switch(name: str) -> bool:
    if field := EngineConfig.model_fields.get(name):
        return bool in (field.annotation, *get_args(field.annotation))
    return name in NEEDLESS and not NEEDLESS[name].takes_value


def json_or_text(text: str) -> Any:
    """The settings' own model reads numbers from text. A chat template may begin with a brace too."""
    return json.loads(text) if text.lstrip().startswith("{") and text.lstrip()[1:2] not in "{%#" else text
