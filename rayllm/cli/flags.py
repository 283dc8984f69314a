"""The engine's settings as flags, spelt as vLLM's recipes spell them."""

import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from typer import Option
from typer.core import TyperCommand

from rayllm.cli.config_file import read_flag_values
from rayllm.compat import NEEDLESS
from rayllm.config import EngineConfig, closest
from rayllm.engine_args import is_switch
from rayllm.errors import SetupError

SHORT = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "quantization": "-q",
    "speculative_config": "-sc",
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "enable_expert_parallel": "-ep",
}
MANY_VALUES = ("--served-model-name", "--lora-modules", "--api-key", "--allowed-media-domains")


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def is_mapping(key: str) -> bool:
    annotation = EngineConfig.model_fields[key].annotation
    kinds = (get_origin(annotation) or annotation, *get_args(annotation))
    return any(inspect.isclass(kind) and issubclass(kind, dict | BaseModel) for kind in kinds)


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command a flag for each of the engine's settings. `read_engine_flags` checks their values."""
    own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
    for key in EngineConfig.model_fields | NEEDLESS:
        flag = flag_of(key)
        names = [f"{flag}/--no-{flag[2:]}" if is_switch(key) else flag, *([SHORT[key]] if key in SHORT else [])]
        may_repeat = key not in EngineConfig.model_fields or is_mapping(key) or flag in MANY_VALUES
        kind: Any = bool if is_switch(key) else list[str] if may_repeat else str
        option = Option(None, *names, **describe(key))
        own.append(inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None))
        command.__annotations__[key] = kind | None
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return command


def describe(key: str) -> dict[str, Any]:
    if not (field := EngineConfig.model_fields.get(key)):
        return {"hidden": True}
    is_choice = get_origin(field.annotation) is Literal
    metavar = "|".join(get_args(field.annotation)) if is_choice else "JSON" if is_mapping(key) else "VALUE"
    default = str(field.default) if isinstance(field.default, str | int | float) else False
    return {"help": field.description, "metavar": None if is_switch(key) else metavar, "show_default": default}


def read_engine_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Gives the keys for `engine`. An error speaks of flags, and names every bad one."""
    engine = {}
    for key, value in flags.items():
        if value is None:
            continue
        if key not in EngineConfig.model_fields:
            ignore(key, value)
        else:
            engine[key] = reduce(merge, (read_json(key, text) for text in value)) if is_mapping(key) else value
    try:
        settings = EngineConfig.model_validate(engine)
    except ValidationError as error:
        keys = (str(problem["loc"][0]) if problem["loc"] else "The settings" for problem in error.errors())
        problems = zip(keys, map(EngineConfig.explain, error.errors()), strict=True)
        raise SetupError(
            " ".join(text.replace(key, flag_of(key) if key in engine else "The flags", 1) for key, text in problems)
        ) from None
    return {key: value for key, value in engine.items() if key in settings.model_fields_set}


def ignore(key: str, given: bool | list[str]) -> None:
    """Gives the notice for a needless flag, unless its value could change a reply."""
    needless = NEEDLESS[key]
    if needless.refusal and isinstance(given, list):
        values = (read_json(key, text) if text.lstrip().startswith("{") else text for text in given)
        if not needless.is_harmless(reduce(merge, values)):
            raise SetupError(f"{flag_of(key)} is refused: {needless.refusal}.")
    print(f"{flag_of(key)} is ignored: {needless.reason}.", file=sys.stderr)


def read_json(key: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise SetupError(f"{flag_of(key)} must be JSON: {error}") from None
    if not isinstance(value, dict):
        raise SetupError(f"{flag_of(key)} must be a JSON object.")
    return value


def merge(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: merge(old.get(key), value) for key, value in new.items()}


def read_adapters(modules: list[str] | None) -> dict[str, str]:
    """Each is NAME=PATH, or JSON with `name` and `path`."""
    adapters = {}
    for text in modules or ():
        if text.lstrip().startswith("{"):
            name, path = map(read_json("lora_modules", text).get, ("name", "path"))
        else:
            name, _, path = text.partition("=")
        if not (name and path):
            raise SetupError(f"--lora-modules takes NAME=PATH, not {text!r}.")
        adapters[name] = path
    return adapters


class EngineCommand(TyperCommand):
    """Takes what vLLM's parser does: `--a_b`, `--flag.key value`, several values after one flag, and `--config`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [one for one in self.get_params(ctx) if one.param_type_name == "option"]
        takes_value = {name: not one.is_flag for one in options for name in (*one.opts, *one.secondary_opts)}  # type: ignore[attr-defined]
        args = list(normalize(args, takes_value))
        parsed, _, _ = self.make_parser(ctx).parse_args(args.copy())
        given = {name for name, value in parsed.items() if value is not None}
        if "flags_file" not in given:
            return super().parse_args(ctx, args)
        # Of a repeated flag the last wins, and mappings are merged. But lists would be joined, and a model named twice.
        lists = (one.opts for one in options if one.name in given and one.opts[0] in MANY_VALUES)
        overridden = {name for names in lists for name in names} | ({"--model"} if "model" in given else set())
        from_file = flags_in(Path(parsed["flags_file"]).expanduser(), takes_value, overridden)
        return super().parse_args(ctx, [*from_file, *args])

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = None  # a table would cut the long names at 80 columns
        super().format_help(ctx, formatter)


def normalize(args: list[str], takes_value: dict[str, bool]) -> Iterator[str]:
    rest, unknown = args[::-1], []
    has_model = any(word.partition("=")[0] in ("--model", "--config") for word in args)
    while rest:
        word = rest.pop()
        if not word.startswith("-") or word == "--":
            has_model = True
            yield word
            continue
        name, equals, value = word.partition("=")
        flag, *path = name.split(".")
        flag = flag.replace("_", "-")
        if flag not in takes_value and takes_value.get(word[:2]) and word[2:].isdigit():  # -O3
            flag, equals, value = word[:2], "=", word[2:]
        if flag not in takes_value:
            unknown.append(flag)
        elif not (equals or (takes_value[flag] and rest)):
            yield flag
        else:
            yield from flag_with(flag, path, value if equals else rest.pop())
        # Until the model has been named, the next word may be the model.
        while flag in MANY_VALUES and has_model and rest and not rest[-1].startswith("-"):
            yield from flag_with(flag, [], rest.pop())
    if unknown:
        raise SetupError(" ".join(explain_unknown(flag, takes_value) for flag in unknown))


def flags_in(file: Path, takes_value: dict[str, bool], overridden: set[str]) -> Iterator[str]:
    for key, value in read_flag_values(file).items():
        name, *path = key.lstrip("-").split(".")
        if (flag := flag_of(name)) not in takes_value:
            raise SetupError(f"In {file}: {explain_unknown(flag, takes_value)}")
        if flag == "--config":
            raise SetupError(f"In {file}: a file of flags cannot name another.")
        if not path and takes_value[flag] == isinstance(value, bool):
            wanted = "a value, not true or false" if takes_value[flag] else "true or false"
            raise SetupError(f"In {file}: {key} takes {wanted}.")
        if not takes_value[flag]:
            opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
            yield from [flag] if value else takes_value.keys() & {opposite}
        elif flag not in overridden:
            for one in value if isinstance(value, list) and flag in MANY_VALUES else [value]:
                yield from flag_with(flag, path, one if isinstance(one, str) else json.dumps(one, default=str))


def flag_with(flag: str, path: list[str], value: Any) -> list[str]:
    if path:
        with suppress(ValueError):
            value = json.loads(value)
        value = json.dumps(reduce(lambda inner, key: {key.replace("-", "_"): inner}, reversed(path), value))
    return [f"{flag}={value}"] if flag.startswith("--") else [flag, value]


def explain_unknown(flag: str, known: dict[str, bool]) -> str:
    if flag in ("--rope-scaling", "--rope-theta"):
        return f"Unknown flag {flag}. Put it in --hf-overrides."
    near = closest(flag, known)
    return f"Unknown flag {flag}." + (f" Did you mean {near}?" if near else "")
