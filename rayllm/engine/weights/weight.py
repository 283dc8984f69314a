"""A matrix [outputs, inputs] in some format. The loader shards and fuses through this interface alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from rayllm.engine.ops.activation import Activation
from rayllm.engine.ops.linear import gated_linear, linear
from rayllm.engine.weights.copier import Copier


class Weight(Protocol):
    def select_outputs(self, outputs: range) -> Self: ...

    def select_inputs(self, inputs: range) -> Self: ...

    @classmethod
    def concatenate(cls, pieces: Sequence[Self], copier: Copier) -> Self:
        """Joins the pieces' outputs on the device. Selecting reads nothing; this does."""

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    def multiply_gated(self, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor: ...


@dataclass(frozen=True)
class Dense:
    matrix: Tensor

    def select_outputs(self, outputs: range) -> "Dense":
        return Dense(self.matrix[outputs.start : outputs.stop])

    def select_inputs(self, inputs: range) -> "Dense":
        return Dense(self.matrix[:, inputs.start : inputs.stop])

    @classmethod
    def concatenate(cls, pieces: Sequence["Dense"], copier: Copier) -> "Dense":
        return cls(copier.place([piece.matrix for piece in pieces]))

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, self.matrix, bias)

    def multiply_gated(self, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        return gated_linear(x, self.matrix, bias, activation)
