"""Reads a YAML file, and says where it is broken."""

from pathlib import Path
from typing import Any

import yaml

from rayllm.errors import SetupError
from rayllm.strict_yaml import SafeLoader

BAD_BLANKS = {
    "\t": "Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}": "The file has no-break spaces, which YAML does not take for spaces.",
}


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        lines = (mark.buffer or "").splitlines()[max(mark.line - 1, 0) : mark.line + 1] if mark else []
        advice = [text for blank, text in BAD_BLANKS.items() if any(blank in line for line in lines)]
        raise SetupError(" ".join([f"{path}{place}: {error.problem}.", *advice])) from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{path} cannot be read: {error}") from None
    if not isinstance(config, dict):
        raise SetupError(f"{path} must be a Ray Serve config, with the key `applications`.")
    return config
