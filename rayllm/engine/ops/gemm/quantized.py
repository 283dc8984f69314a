"""GEMMs with weights that stay quantized. For one matrix, every way here gives a row the same bits."""

from functools import cache

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.activation import FUSED_GATES, Activation, activate
from rayllm.engine.ops.gemm.dequantize import QUANT_BLOCK_K, QuantFormat, QuantizedMatrix, dequantize
from rayllm.engine.ops.gemm.linear import gated_linear, has_hopper_gemm, hopper_linear, linear
from rayllm.engine.ops.gemm.tiling import SMALL_M, waves
from rayllm.engine.rounding import ceil_div

FILLING_ROWS = 20480  # about as many as keep a large GPU busy
MIN_SPLIT_K = 512
WGMMA_FORMATS = (QuantFormat.INTEGERS, QuantFormat.FLOATS, QuantFormat.MXFP8, QuantFormat.MXFP4, QuantFormat.NVFP4)
WGMMA_BLOCK_N = {64: (256, 192, 128, 64), 128: (192, 128, 64), 192: (128,), 256: (128,)}  # by block_m
# Past so many tokens it is faster to dequantize the whole matrix once, and run the 16-bit GEMM.
MAX_WGMMA_TOKENS, MAX_MMA_TOKENS, MAX_PORTABLE_TOKENS = 768, 64, 256


def quantized_linear(x: Tensor, matrix: QuantizedMatrix, bias: Tensor | None, gate: Activation | None) -> Tensor:
    """With a gate, the rows are [gate; up]."""
    tokens, rows = len(x), len(matrix.qweight)
    if not uses_kernels(x) or not tokens:
        return dequantized_linear(x, matrix, bias, gate, splits=1)
    if not has_hopper_gemm(rows, matrix.inputs) or matrix.inputs % QUANT_BLOCK_K:
        if tokens > MAX_PORTABLE_TOKENS and gemms_agree(rows, matrix.inputs, bias is not None, x.dtype, x.device):
            return dequantized_linear(x, matrix, bias, gate, splits=1)
        return portable_quantized_linear(x, matrix, bias, gate, rows, 8 if tokens <= 8 else 32)
    if has_wgmma_kernel(matrix, rows) and SMALL_M < tokens <= MAX_WGMMA_TOKENS:
        return wgmma_quantized_linear(x, matrix, bias, gate, count_splits(matrix))
    gemm = tma_quantized_linear if tokens <= MAX_MMA_TOKENS else dequantized_linear
    return gemm(x, matrix, bias, gate, count_splits(matrix))


@cache
def gemms_agree(rows: int, inputs: int, biased: bool, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the 16-bit GEMM gives the portable kernel's bits for this shape. cuBLAS does not promise that."""
    generator = torch.Generator(device).manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, dtype=dtype, device=device)
        for shape in ((MAX_PORTABLE_TOKENS, inputs), (rows, inputs), (rows,))
    )
    matrix, added = QuantizedMatrix(QuantFormat.PLAIN, inputs, weight), bias if biased else None
    return portable_quantized_linear(x, matrix, added, None, rows, 32).equal(linear(x, weight, added, True))


def count_splits(matrix: QuantizedMatrix) -> int:
    """Into how many parts K is cut. That changes a sum's bits, so only the matrix's shape decides."""
    for splits in 4, 2:
        has_room = len(matrix.qweight) * splits <= FILLING_ROWS and matrix.inputs >= splits * MIN_SPLIT_K
        if has_room and matrix.inputs % (splits * QUANT_BLOCK_K) == 0:
            return splits
    return 1


def dequantized_linear(
    x: Tensor, matrix: QuantizedMatrix, bias: Tensor | None, gate: Activation | None, splits: int
) -> Tensor:
    weight = dequantize(matrix, x.dtype)
    if splits > 1:
        out = hopper_linear(x, weight, bias, None, fresh_weight=True, splits=splits)
        return out if gate is None else activate(out, gate, gated=True)
    if gate is None:
        return linear(x, weight, bias, fresh_weight=True)
    return gated_linear(x, weight, bias, gate, fresh_weight=True)


def tma_quantized_linear(
    x: Tensor, matrix: QuantizedMatrix, bias: Tensor | None, gate: Activation | None, splits: int
) -> Tensor:
    out = empty_result(x, len(matrix.qweight), gate)
    kernels().tma_quantized_linear(
        out, x, *matrix.arguments, bias, int(gate or 0), 1, None, False, 8 if len(x) <= 8 else 32, splits
    )
    return apply_unfused(out, gate)


def has_wgmma_kernel(matrix: QuantizedMatrix, rows: int) -> bool:
    has_four_bits = 2 * matrix.qweight.shape[1] >= matrix.inputs
    return matrix.format in WGMMA_FORMATS and has_four_bits and rows % 16 == 0 and has_hopper_gemm(rows, matrix.inputs)


def choose_wgmma_tile(m_tiles: dict[int, int], rows: int) -> tuple[int, int]:
    """Takes the number of tiles down for each block_m, and gives block_m and block_n."""

    def cost(tile: tuple[int, int]) -> int:
        # Fitted. Dequantizing takes as long for few tokens, and a lone warpgroup idles the tensor cores meanwhile.
        block_m, block_n = tile
        return waves(m_tiles[block_m], rows, block_n) * (max(block_m, 80) + 40) * (block_n + 32)

    return min(((block_m, block_n) for block_m in m_tiles for block_n in WGMMA_BLOCK_N[block_m]), key=cost)


def wgmma_quantized_linear(
    x: Tensor, matrix: QuantizedMatrix, bias: Tensor | None, gate: Activation | None, splits: int
) -> Tensor:
    tokens, rows = len(x), len(matrix.qweight)
    if splits > 1 and gate is not None:
        return activate(wgmma_quantized_linear(x, matrix, bias, None, splits), gate, gated=True)
    block_m, block_n = choose_wgmma_tile({size: ceil_div(tokens, size) * splits for size in WGMMA_BLOCK_N}, rows)
    out = empty_result(x, rows, gate)
    parts = x.new_empty(splits, tokens, rows, dtype=torch.float32) if splits > 1 else None
    kernels().quantized_wgmma_linear(
        out, x, *matrix.arguments, bias, int(gate or 0), 1, None, False, parts, block_m, block_n
    )
    return apply_unfused(out, gate)


def portable_quantized_linear(
    x: Tensor,
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    gate: Activation | None,
    rows: int,
    block_m: int,
    expert_tiles: Tensor | None = None,
) -> Tensor:
    """Runs the kernel for any GPU and shape. `rows` counts those of one expert, or of the matrix."""
    out = empty_result(x, rows, gate)
    kernels().quantized_linear(
        out, x, *matrix.arguments, bias, gate in FUSED_GATES, int(gate or 0), block_m, expert_tiles
    )
    return apply_unfused(out, gate)


def empty_result(x: Tensor, rows: int, gate: Activation | None) -> Tensor:
    return x.new_empty(len(x), rows // 2 if gate in FUSED_GATES else rows)


def apply_unfused(out: Tensor, gate: Activation | None) -> Tensor:
    """Applies a gate that the kernels do not."""
    return out if gate is None or gate in FUSED_GATES else activate(out, gate, gated=True)
