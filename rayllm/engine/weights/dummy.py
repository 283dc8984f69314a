"""Random weights, for measuring a model's speed without its files."""

import math
import zlib
from collections.abc import Collection

import torch
from torch import Tensor

from rayllm.engine.weights.source import Source

NOISE = 1 << 22


class Dummy(Source):
    """Each matrix is a view of one stretch of noise, chosen by its name, so all ranks agree on it."""

    def __init__(self, device: torch.device) -> None:
        self.noise = torch.randn(2 * NOISE, generator=torch.Generator().manual_seed(0)).mul_(0.02).to(device)

    @property
    def names(self) -> Collection[str]:
        return ()

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1 and name.endswith(".weight"):  # of a norm
            return self.noise.new_ones(shape)
        rows, columns = math.prod(shape[:-1]), shape[-1]
        step = min(columns, (NOISE - columns) // rows)  # the rows of a large matrix overlap
        return self.noise.as_strided((rows, columns), (step, 1), zlib.crc32(name.encode()) % NOISE).view(
            shape
        )
