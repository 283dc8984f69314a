"""Reads a YAML file, and says where it is broken."""

from pathlib import Path
from typing import Any

import yaml

from rayllm.errors import SetupError
from rayllm.strict_yaml import SafeLoader, TextLoader

BAD_BLANKS = {
    "\t": "Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}": "The file has no-break spaces, which YAML does not take for spaces.",
}


def read_config(path: Path) -> dict[str, Any]:
    (config,) = read_yaml(path, SafeLoader)
    if not isinstance(config, dict):
        raise SetupError(f"{path} must be a Ray Serve config, with the key `applications`.")
    return config


def read_flag_values(path: Path) -> dict[str, Any]:
    """The file of `--config`. A number stays as it is written, so a key `007` or a name `1.10` is not changed."""
    values, texts = read_yaml(path, SafeLoader, TextLoader)
    if not isinstance(values, dict):
        raise SetupError(f"{path} must map flags to their values, such as `max-model-len: 4096`.")
    if "applications" in values:
        raise SetupError(f"{path} is a Ray Serve config, and --config takes a file of flags. Run: rayllm serve {path}")
    return {
        str(key): value if isinstance(value, bool | dict) else texts.get(key, value)
        for key, value in values.items()
        if value is not None
    }


def read_yaml(path: Path, *loaders: Any) -> list[Any]:
    try:
        data = path.read_bytes()  # once, since it may be a pipe
        return [yaml.load(data, loader) for loader in loaders]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        lines = (mark.buffer or "").splitlines()[max(mark.line - 1, 0) : mark.line + 1] if mark else []
        advice = [text for blank, text in BAD_BLANKS.items() if any(blank in line for line in lines)]
        raise SetupError(" ".join([f"{path}{place}: {error.problem}.", *advice])) from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{path} cannot be read: {error}") from None
