"""A matrix [outputs, inputs] in some format. The loader shards and fuses through `LazyWeight` alone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.elementwise.fp8 import quantize
from rayllm.engine.ops.gemm.dequantize import QuantFormat, QuantizedMatrix
from rayllm.engine.ops.gemm.fp8_linear import Fp8Matrix, fp8_linear
from rayllm.engine.ops.gemm.linear import empty_chunk_major, gated_linear, has_hopper_gemm, linear
from rayllm.engine.ops.gemm.onednn import lay_out_for_onednn, suits_onednn
from rayllm.engine.ops.gemm.quantized import quantized_linear
from rayllm.engine.weights.copier import Copier


class Weight(Protocol):
    """On the device."""

    def multiply(self, x: Tensor, bias: Tensor | None, gate: Activation | None = None) -> Tensor:
        """With a gate, the outputs are [gate; up], and this gives f(gate) * up."""


class LazyWeight(Protocol):
    """Still in the checkpoint. Selecting reads nothing."""

    @property
    def kind(self) -> Hashable:
        """Pieces can be joined if this is the same."""

    def select_outputs(self, outputs: range) -> "LazyWeight": ...

    def select_inputs(self, inputs: range) -> "LazyWeight": ...

    def concatenate(self, pieces: Sequence[Any], copier: Copier) -> Weight:
        """Reads pieces of this one's format, and joins their outputs on the device."""

    def pack(self, pieces: Sequence[Any], copier: Copier) -> QuantizedMatrix:
        """The same, in the form that the kernel for experts takes."""


@dataclass(frozen=True)
class Dense:
    matrix: Tensor
    kind = "dense"

    def select_outputs(self, outputs: range) -> "Dense":
        return Dense(self.matrix[outputs.start : outputs.stop : outputs.step])

    def select_inputs(self, inputs: range) -> "Dense":
        return Dense(self.matrix[:, inputs.start : inputs.stop])

    def concatenate(self, pieces: Sequence["Dense"], copier: Copier) -> "Dense":
        if suits_chunk_major(pieces, copier):
            return Dense(pack_chunk_major(pieces, copier).qweight)
        return Dense.placed(self.pack(pieces, copier).qweight, copier)

    @staticmethod
    def placed(matrix: Tensor, copier: Copier) -> "Dense":
        """Of a matrix that the copier is bringing to the device."""
        if not (suits_onednn(matrix) and copier.for_decoding):
            return Dense(matrix)
        copier.wait(leaving=0)
        return Dense(lay_out_for_onednn(matrix))

    def pack(self, pieces: Sequence["Dense"], copier: Copier) -> QuantizedMatrix:
        return QuantizedMatrix(
            QuantFormat.PLAIN, self.matrix.shape[1], copier.place([piece.matrix for piece in pieces])
        )

    def multiply(self, x: Tensor, bias: Tensor | None, gate: Activation | None = None) -> Tensor:
        return linear(x, self.matrix, bias) if gate is None else gated_linear(x, self.matrix, bias, gate)


def suits_chunk_major(pieces: Sequence[Any], copier: Copier, experts: int = 1) -> bool:
    if copier.device.type != "cuda" or copier.dtype == torch.float32 or any(p.kind != Dense.kind for p in pieces):
        return False
    return has_hopper_gemm(sum(len(piece.matrix) for piece in pieces) // experts, pieces[0].matrix.shape[1])


def pack_chunk_major(pieces: Sequence[Dense], copier: Copier) -> QuantizedMatrix:
    stored = [piece.matrix for piece in pieces]
    inputs = stored[0].shape[1]
    placed = empty_chunk_major(sum(map(len, stored)), inputs, copier.dtype, copier.device)
    return QuantizedMatrix(QuantFormat.PLAIN, inputs, copier.fill(placed, stored))


@dataclass(frozen=True)
class QuantizedWeight:
    matrix: QuantizedMatrix
    order: Tensor | None = None  # of the inputs, where they were sorted into their groups

    def multiply(self, x: Tensor, bias: Tensor | None, gate: Activation | None = None) -> Tensor:
        return quantized_linear(x if self.order is None else x.index_select(1, self.order), self.matrix, bias, gate)


@dataclass(frozen=True)
class Fp8Weight:
    """Multiplies in FP8. It takes x quantized already, too."""

    matrix: Fp8Matrix
    input_scale: float
    dtype: torch.dtype

    def multiply(self, x: Tensor, bias: Tensor | None, gate: Activation | None = None) -> Tensor:
        quantized = x if x.dtype == torch.uint8 else quantize(x, self.input_scale)
        out = fp8_linear(quantized, self.matrix, bias, self.dtype)
        return out if gate is None else activate(out, gate, gated=True)
