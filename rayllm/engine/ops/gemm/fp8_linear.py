"""GEMMs of FP8 activations with FP8 weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import has_hopper_kernels, kernels
from rayllm.engine.ops.elementwise.fp8 import split
from rayllm.engine.ops.gemm.tiling import BLOCK_FP8_BLOCK_N, BLOCK_N, SMALL_M, choose_narrow_tiling, choose_tiling

RATIO_ROWS = 32  # as in kernels/gemm/fp8_scales.cuh
LEAST_SCALE = 2.0**-50  # of the greatest in its rows. A block of zeros may have a scale of 0.


@dataclass(frozen=True)
class Fp8Matrix:
    qweight: Tensor  # FP8 [rows, inputs]
    # float32 [rows]. Or [rows / RATIO_ROWS, blocks]: each block's scale over the next one's, and the last as it is.
    scales: Tensor

    @classmethod
    def of(cls, qweight: Tensor, scales: Tensor) -> "Fp8Matrix":
        """scales is [rows, 1], or [rows, blocks] and alike within every RATIO_ROWS rows."""
        if scales.shape[1] == 1:
            return cls(qweight, scales.flatten())
        scales = scales[::RATIO_ROWS]
        least = (scales.abs().amax(1, keepdim=True) * LEAST_SCALE).clamp_(min=torch.finfo(scales.dtype).tiny)
        scales = scales.where(scales.abs() > least, least)
        return cls(qweight, torch.cat([scales[:, :-1] / scales[:, 1:], scales[:, -1:]], 1))

    @property
    def inputs(self) -> int:
        return self.qweight.shape[1]

    @property
    def has_blocks(self) -> bool:
        return self.scales.dim() == 2

    def select(self, rows: slice) -> "Fp8Matrix":
        each = RATIO_ROWS if self.has_blocks else 1
        return Fp8Matrix(self.qweight[rows], self.scales[rows.start // each : rows.stop // each])

    def dequantize(self) -> Tensor:
        scales = self.scales.flip(1).cumprod(1).flip(1)[:, None] if self.has_blocks else self.scales[:, None, None]
        blocks = self.qweight.float().view(len(scales), -1, scales.shape[2], self.inputs // scales.shape[2])
        return blocks.mul_(scales[..., None]).view(self.qweight.shape)


def multiplies_in_fp8(outputs: int, inputs: int, device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cpu" or dtype == torch.float32:
        return inputs % 4 == 0
    return has_hopper_kernels() and inputs % 128 == 0 and outputs % 8 == 0


def fp8_linear(x: Tensor, matrix: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x is quantized."""
    if not x.is_cuda or dtype == torch.float32 or not len(x):
        return fp8_linear_reference(x, matrix, bias).to(dtype)
    tokens, outputs = len(x), len(matrix.qweight)
    out = x.new_empty(tokens, outputs, dtype=dtype)
    if tokens <= SMALL_M:
        tiling = choose_narrow_tiling(tokens, outputs)
    else:
        widths = BLOCK_FP8_BLOCK_N if matrix.has_blocks else BLOCK_N[False]
        tiling = choose_tiling(tokens, outputs, matrix.inputs // 2, widths)
    kernels().linear_fp8(out, x, matrix.qweight, matrix.scales, bias, *tiling)
    return out


def fp8_linear_reference(x: Tensor, matrix: Fp8Matrix, bias: Tensor | None) -> Tensor:
    values, token_scales = split(x)
    out = (values.float() @ matrix.dequantize().T) * token_scales
    return out if bias is None else out + bias
