"""Walks over all that a built model holds: its tensors, and the numbers beside them."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

NOT_PARTS = ("shard", "lora_targets")  # they describe a model, and hold nothing of their own


class Leaf(NamedTuple):
    path: str
    value: Any  # a dataclass gives its type, and then its fields
    owner: Any = None  # the dataclass, if the value is one of its fields

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, Tensor | np.ndarray)

    @property
    def is_scale(self) -> bool:
        """Whether it is a number that a kernel takes by value, and that may follow from the weights."""
        numbers = self.value if isinstance(self.value, tuple) else [self.value]
        return self.owner is not None and all(isinstance(number, float) for number in numbers)


def leaves(part: Any, path: str = "", owner: Any = None) -> Iterator[Leaf]:
    if is_dataclass(part):
        yield Leaf(path, type(part))
        for field in fields(part):
            if field.name not in NOT_PARTS:
                yield from leaves(getattr(part, field.name), f"{path}.{field.name}", part)
    elif isinstance(part, nn.Module):
        for name, tensor in (*part.named_parameters(), *part.named_buffers()):
            yield Leaf(f"{path}.{name}", tensor)
    elif isinstance(part, list | tuple) and not all(isinstance(item, int | float | str) for item in part):
        yield Leaf(path, len(part))
        for index, item in enumerate(part):
            yield from leaves(item, f"{path}.{index}")
    else:
        yield Leaf(path, part, owner)
