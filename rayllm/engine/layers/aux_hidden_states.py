"""The target's hidden states that a draft head reads."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AuxHiddenStates:
    """They are the inputs of some layers, side by side; or with no layers, the output of the final norm.

    The layer past the last stands for the input of that norm.
    """

    layers: tuple[int, ...]
    buffer: Tensor  # [the most tokens of a step, their sizes together], at one address for CUDA graphs

    def reads_output(self, num_layers: int) -> bool:
        return not self.layers or num_layers in self.layers

    def has_any_before(self, layer: int) -> bool:
        return min(self.layers, default=layer) < layer

    def keep_input(self, layer: int, x: Tensor, residual: Tensor) -> None:
        for index, own in enumerate(self.layers):
            if own == layer:
                torch.add(x, residual, out=self.buffer[: len(x)].chunk(len(self.layers), 1)[index])

    def keep_output(self, normed: Tensor) -> None:
        if not self.layers:
            self.buffer[: len(normed)] = normed
