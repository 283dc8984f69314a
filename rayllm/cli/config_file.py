"""Reads a YAML file, and says where it is broken."""

from pathlib import Path
from typing import Any

import yaml

from rayllm.errors import SetupError


class Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            config = yaml.load(file, Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        advice = " Indent with spaces, not tabs." * ("'\\t'" in str(error.problem))
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise SetupError(f"{path}{place}: {error.problem}.{advice}") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{path} cannot be read: {error}") from None
    if not isinstance(config, dict):
        raise SetupError(f"{path} must be a Ray Serve config, with the key `applications`.")
    return config
