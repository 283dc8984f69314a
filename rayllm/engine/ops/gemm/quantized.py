"""Products with weights that stay packed. `kernels/gemm/dequantizers.cuh` describes the layouts."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.elementwise.fp8 import FP8
from rayllm.engine.ops.gemm.linear import FUSED_GATES, gated_linear, has_hopper_gemm, hopper_linear, linear
from rayllm.engine.rounding import ceil_div

QUANT_BLOCK_K = 128
FILLING_ROWS = 20480  # about as many as keep a large card busy
LEAST_SPLIT_INPUTS = 512


class QuantFormat(IntEnum):
    PLAIN = 0
    INTEGERS = 1
    ACT_ORDER = 2
    FLOATS = 3
    LUT = 4
    ONE_CODEBOOK = 5
    TWO_CODEBOOKS = 6


@dataclass(frozen=True)
class QuantizedMatrix:
    format: QuantFormat
    inputs: int
    qweight: Tensor  # [rows, ...]
    scales_zeros: Tensor | None = None  # [rows, groups, 2] of scales and zeros; for floats, float32 [rows, blocks]
    per_row: Tensor | None = None
    tables: Tensor | None = None

    @property
    def arguments(self) -> tuple[object, ...]:
        return int(self.format), self.qweight, self.scales_zeros, self.per_row, self.tables

    def select(self, rows: slice) -> "QuantizedMatrix":
        scales_zeros, per_row = (None if part is None else part[rows] for part in (self.scales_zeros, self.per_row))
        return replace(self, qweight=self.qweight[rows], scales_zeros=scales_zeros, per_row=per_row)


def pack_qweight(qweight: Tensor, bits: int) -> Tensor:
    """From uint8 [rows, inputs] to the kernels' layout, for 2, 4 or 8 bits."""
    blocks = F.pad(qweight, (0, -qweight.shape[1] % QUANT_BLOCK_K)).view(len(qweight), -1, bits, 16 // bits, 4, 2)
    fields = blocks.permute(0, 1, 4, 2, 5, 3).reshape(len(qweight), -1, 8 // bits)  # lane, word, half, pair
    return (fields << torch.arange(0, 8, bits, dtype=torch.uint8, device=qweight.device)).sum(2, dtype=torch.uint8)


def unpack_qweight(packed: QuantizedMatrix) -> Tensor:
    """The reverse, with the padding."""
    rows, blocks = len(packed.qweight), ceil_div(packed.inputs, QUANT_BLOCK_K)
    bits = packed.qweight.shape[1] * 8 // QUANT_BLOCK_K // blocks
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.qweight.device)
    fields = packed.qweight[:, :, None] >> shifts & (1 << bits) - 1
    return fields.view(rows, blocks, 4, bits, 2, 16 // bits).permute(0, 1, 3, 5, 2, 4).reshape(rows, -1)


def dequantize(packed: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    if not packed.qweight.is_cuda or dtype == torch.float32:
        return dequantize_reference(packed)[:, : packed.inputs].to(dtype)
    out = packed.qweight.new_empty(len(packed.qweight), packed.inputs, dtype=dtype)
    kernels().dequantize(out, *packed.arguments)
    return out


def dequantize_reference(packed: QuantizedMatrix) -> Tensor:
    rows, scales_zeros, per_row, tables = len(packed.qweight), packed.scales_zeros, packed.per_row, packed.tables
    match packed.format:
        case QuantFormat.PLAIN:
            return packed.qweight
        case QuantFormat.INTEGERS if scales_zeros is not None:
            scales, zeros = scales_zeros.float().split(1, dim=2)
            return ((unpack_qweight(packed).view(rows, scales_zeros.shape[1], -1) - zeros) * scales).flatten(1)
        case QuantFormat.ACT_ORDER if scales_zeros is not None and tables is not None:
            scales, zeros = (part.gather(1, tables[per_row].long()) for part in scales_zeros.float().unbind(2))
            return (unpack_qweight(packed) - zeros) * scales
        case QuantFormat.FLOATS if scales_zeros is not None:
            return (
                unpack_qweight(packed).view(FP8).float().view(rows, -1, QUANT_BLOCK_K) * scales_zeros[..., None]
            ).flatten(1)
        case QuantFormat.LUT if per_row is not None:
            return per_row.gather(1, unpack_qweight(packed).long())
    assert per_row is not None and tables is not None
    books, entries = tables.shape[1:3]  # [sets, books, entries, 8]
    qweight, (scales, sets) = packed.qweight.long() & 0xFFFF, per_row.T[:, :, None]
    vectors = [tables[sets.long(), book, qweight // entries**book % entries].float() for book in range(books)]
    return torch.stack(vectors).sum(0).flatten(1) * scales


def quantized_linear(x: Tensor, packed: QuantizedMatrix, bias: Tensor | None, gate: Activation | None) -> Tensor:
    """With a gate, the rows are [gate; up]. Every way here gives a row the same bits."""
    if not uses_kernels(x) or not len(x):
        return dequantized_linear(x, packed, bias, gate, splits=1)
    if not has_hopper_gemm(len(packed.qweight), packed.inputs) or packed.inputs % QUANT_BLOCK_K:
        return portable_quantized_linear(x, packed, bias, gate, len(x), len(packed.qweight), tile_tokens(len(x)))
    product = tma_quantized_linear if len(x) <= max_tma_tokens(packed) else dequantized_linear
    return product(x, packed, bias, gate, count_splits(packed))


def max_tma_tokens(packed: QuantizedMatrix) -> int:
    """The TMA kernel dequantizes anew for every 32 tokens. Past this many, dequantizing once is faster."""
    if packed.format not in (QuantFormat.INTEGERS, QuantFormat.FLOATS):
        return 64  # these look things up in tables
    takes_whole_bytes = packed.qweight.shape[1] == packed.inputs
    return 96 if takes_whole_bytes else 160


def count_splits(packed: QuantizedMatrix) -> int:
    """Into how many parts the inputs are cut. That changes a sum's bits, so only the matrix's shape decides."""
    for splits in 4, 2:
        has_room = len(packed.qweight) * splits <= FILLING_ROWS and packed.inputs >= splits * LEAST_SPLIT_INPUTS
        if has_room and packed.inputs % (splits * QUANT_BLOCK_K) == 0:
            return splits
    return 1


def dequantized_linear(
    x: Tensor, packed: QuantizedMatrix, bias: Tensor | None, gate: Activation | None, splits: int
) -> Tensor:
    matrix = dequantize(packed, x.dtype)
    if splits > 1:
        out = hopper_linear(x, matrix, bias, None, fresh_weight=True, splits=splits)
        return out if gate is None else activate(out, gate, gated=True)
    if gate is None:
        return linear(x, matrix, bias, fresh_weight=True)
    return gated_linear(x, matrix, bias, gate, fresh_weight=True)


def tma_quantized_linear(
    x: Tensor, packed: QuantizedMatrix, bias: Tensor | None, gate: Activation | None, splits: int
) -> Tensor:
    """Runs Hopper's kernel that decodes in registers."""
    out = empty_result(x, len(x), len(packed.qweight), gate)
    kernels().tma_quantized_linear(out, x, *packed.arguments, bias, int(gate or 0), splits)
    return apply_unfused(out, gate)


def tile_tokens(tokens: int) -> int:
    return 8 if tokens <= 8 else 32


def portable_quantized_linear(
    x: Tensor,
    packed: QuantizedMatrix,
    bias: Tensor | None,
    gate: Activation | None,
    results: int,
    width: int,
    tile: int,
    expert_lists: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """Runs the kernel for any GPU, and for experts. `width` counts the rows of one expert, or of the matrix."""
    out = empty_result(x, results, width, gate)
    kernels().quantized_linear(
        out, x, *packed.arguments, bias, gate in FUSED_GATES, int(gate or 0), tile, *expert_lists
    )
    return apply_unfused(out, gate)


def empty_result(like: Tensor, rows: int, width: int, gate: Activation | None) -> Tensor:
    return like.new_empty(rows, width // 2 if gate in FUSED_GATES else width)


def apply_unfused(out: Tensor, gate: Activation | None) -> Tensor:
    """Applies a gate that the kernels do not."""
    return out if gate is None or gate in FUSED_GATES else activate(out, gate, gated=True)
