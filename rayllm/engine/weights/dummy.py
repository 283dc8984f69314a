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
        generator = torch.Generator().manual_seed(0)
        self.noise = torch.randn(2 * NOISE, generator=generator).mul_(0.02).to(device)
        # For quantized formats.
        self.bits = torch.randint(-(2**31), 2**31, (2 * NOISE,), generator=generator).int().to(device)
        self.floats = (self.noise * 200).to(torch.float8_e4m3fn)
        self.scales = self.noise.abs() * 0.1 + 0.001
        self.exponents = self.bits.view(torch.uint8)[: 2 * NOISE] % 2 + 119

    @property
    def names(self) -> Collection[str]:
        return ()

    def get(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
        if len(shape) == 1 and name.endswith((".weight", "router.scale", "expert_scale")):  # of a norm, or its like
            return self.noise.new_ones(shape)
        if name.endswith("scalar"):  # a layer skips a scale of 1
            return self.noise.new_full(shape, 0.9)
        if name.endswith("bias"):  # noise here is the same for every token, and would draw all to the same experts
            return self.noise.new_zeros(shape)
        noise = self.noise
        if "scale" in name and dtype == torch.uint8:
            noise = self.exponents
        elif "scale" in name and not dtype:
            noise = self.scales
        elif dtype:
            noise = self.floats if dtype.is_floating_point else self.bits.view(dtype)
        inner = min(len(shape) - 1, 2)  # a row of stacked experts may be cut into blocks
        rows, columns = math.prod(shape[:inner]), math.prod(shape[inner:])
        step = min(columns, (NOISE - columns) // rows)  # the rows of a large matrix overlap
        return noise.as_strided((rows, columns), (step, 1), zlib.crc32(name.encode()) % NOISE).view(shape)
