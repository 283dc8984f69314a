"""One GEMM for all experts, over rows that are sorted by expert. Every kernel here gives a row the same bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.ops.elementwise.activation import Activation
from rayllm.engine.ops.gemm.dequantize import QuantFormat, QuantizedMatrix
from rayllm.engine.ops.gemm.fp8_linear import Fp8Matrix
from rayllm.engine.ops.gemm.linear import has_hopper_gemm
from rayllm.engine.ops.gemm.quantized import (
    apply_unfused,
    choose_wgmma_tile,
    empty_result,
    has_wgmma_kernel,
    portable_quantized_linear,
)
from rayllm.engine.ops.gemm.tiling import (
    GROUPED_BLOCK_N,
    GROUPED_FP8_BLOCK_N,
    NARROW_BLOCK_N,
    SMALL_M,
    SMALL_M_BLOCK_N,
    choose_grouped_tiling,
    narrow_tiling,
)

PLAIN_BLOCK_M = (8, 16, 64, 128)  # where 32 would hold the mean, a busy expert's further tiles cost more
WGMMA_BLOCK_M = (64, 128)  # its kernel shortens a tile that is not full
PORTABLE_BLOCK_M = (8, 32)
MAX_NARROW_M = 8  # for FP8 experts; in a higher narrow tile, x takes too much of each stage
MAX_MMA_TOKENS = 2  # of a step, for quantized experts; with more, the persistent wgmma kernel is as fast


@dataclass(frozen=True)
class ExpertWeights:
    """One projection of every expert, one after another."""

    matrix: QuantizedMatrix | Fp8Matrix
    bias: Tensor | None
    count: int

    @property
    def rows(self) -> int:
        return len(self.matrix.qweight) // self.count

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """The heights of tile that its kernel takes."""
        if isinstance(self.matrix, Fp8Matrix):
            return PLAIN_BLOCK_M
        if self.matrix.format is QuantFormat.PLAIN:
            return PLAIN_BLOCK_M if has_hopper_gemm(self.rows, self.matrix.inputs) else PORTABLE_BLOCK_M
        return WGMMA_BLOCK_M if has_wgmma_kernel(self.matrix, self.rows) else PORTABLE_BLOCK_M


@dataclass(frozen=True)
class Tiles:
    """Dispatch's list on the device; see `kernels/moe/experts.cuh`."""

    entries: Tensor
    block_m: int
    tokens: int  # of the step, so no tile has more
    expected: int  # about so many of them are in use
    portable: bool


def grouped_linear(x: Tensor, weights: ExpertWeights, gate: Activation | None, tiles: Tiles, first: bool) -> Tensor:
    """Only the first after dispatch must wait for the list. The second reads its weights ahead."""
    matrix, bias, rows = weights.matrix, weights.bias, weights.rows
    assert isinstance(matrix, QuantizedMatrix)
    if tiles.portable:
        return portable_quantized_linear(x, matrix, bias, gate, rows, tiles.block_m, tiles.entries)
    out = empty_result(x, rows, gate)
    grouping = int(gate or 0), weights.count, tiles.entries, first
    if matrix.format is QuantFormat.PLAIN:
        widths = SMALL_M_BLOCK_N if tiles.block_m <= SMALL_M else GROUPED_BLOCK_N
        tiling = choose_grouped_tiling(tiles.block_m, tiles.expected, rows, matrix.inputs, widths)
        kernels().grouped_linear(out, x, matrix.qweight, bias, *grouping, *tiling[:4])
    elif tiles.tokens <= MAX_MMA_TOKENS:
        kernels().tma_quantized_linear(out, x, *matrix.arguments, bias, *grouping, 8, 1)
    else:
        tile = choose_wgmma_tile({tiles.block_m: tiles.expected}, rows)
        kernels().quantized_wgmma_linear(out, x, *matrix.arguments, bias, *grouping, None, *tile)
    return apply_unfused(out, gate)


def grouped_fp8_linear(x: Tensor, weights: ExpertWeights, tiles: Tiles, first: bool, dtype: torch.dtype) -> Tensor:
    """x is quantized."""
    matrix, out = weights.matrix, x.new_empty(len(x), weights.rows, dtype=dtype)
    assert isinstance(matrix, Fp8Matrix)
    if tiles.block_m <= MAX_NARROW_M:
        tiling = narrow_tiling(tiles.block_m, max(NARROW_BLOCK_N))
    else:
        shape = tiles.block_m, tiles.expected, weights.rows
        tiling = choose_grouped_tiling(*shape, matrix.inputs // 2, GROUPED_FP8_BLOCK_N)
    kernels().grouped_linear_fp8(
        out, x, matrix.qweight, matrix.scales, weights.bias, weights.count, tiles.entries, first, *tiling[:4]
    )
    return out
