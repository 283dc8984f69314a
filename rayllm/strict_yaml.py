"""YAML loaders that refuse a repeated key. PyYAML would keep the last value and drop the others."""

from typing import Any

import yaml
from yaml.composer import Composer


class UniqueKeys(Composer):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):  # PyYAML refuses the others
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


class SafeLoader(UniqueKeys, yaml.SafeLoader):
    pass


class TextLoader(UniqueKeys, yaml.BaseLoader):
    """Every value stays a string, so `007` keeps its zeros."""
