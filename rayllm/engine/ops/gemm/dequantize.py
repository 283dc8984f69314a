"""The formats of quantized weights. `kernels/gemm/dequantizers.cuh` describes their layouts."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.ops.elementwise.fp8 import FP8
from rayllm.engine.rounding import ceil_div

QUANT_BLOCK_K = 128
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
# How the four codes of 16 bits are moved: a field's first bit, its mask, and its new first bit.
FP4_BITS = (0, 7, 6), (3, 1, 15), (4, 7, 3), (7, 1, 12), (8, 7, 0), (11, 1, 9), (12, 3, 13), (14, 3, 10)
FOURTH_CODE = 0x6C00


class QuantFormat(IntEnum):
    PLAIN = 0
    INTEGERS = 1
    ACT_ORDER = 2
    FLOATS = 3
    LUT = 4
    ONE_CODEBOOK = 5
    TWO_CODEBOOKS = 6
    MXFP4 = 7
    NVFP4 = 8
    MXFP8 = 9


@dataclass(frozen=True)
class QuantizedMatrix:
    format: QuantFormat
    inputs: int
    qweight: Tensor  # [rows, ...]
    scales_zeros: Tensor | None = None  # [rows, groups, 2]; for FP8, float32 [rows, blocks]; for FP4 and MXFP8, bytes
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


def pack_fp4(codes: Tensor) -> Tensor:
    """Like `pack_qweight`, and then moves each code's bits to their places."""
    halves = pack_qweight(codes, 4).view(torch.int16)
    moved = torch.zeros_like(halves)
    for old, mask, new in FP4_BITS:
        moved |= (halves >> old & mask) << new
    return swap_fourth_codes(moved).view(torch.uint8)


def unpack_fp4(matrix: QuantizedMatrix) -> Tensor:
    moved = swap_fourth_codes(matrix.qweight.view(torch.int16))
    halves = torch.zeros_like(moved)
    for old, mask, new in FP4_BITS:
        halves |= (moved >> new & mask) << old
    return unpack_qweight(replace(matrix, qweight=halves.view(torch.uint8)))


def swap_fourth_codes(halves: Tensor) -> Tensor:
    """Between the halves of each word, since the kernels' rotation swaps them back."""
    words = halves.unflatten(1, (-1, 2))
    return (words & ~FOURTH_CODE | words.flip(2) & FOURTH_CODE).flatten(1)


def unpack_qweight(matrix: QuantizedMatrix) -> Tensor:
    """The reverse of `pack_qweight`, with the padding."""
    rows, blocks = len(matrix.qweight), ceil_div(matrix.inputs, QUANT_BLOCK_K)
    bits = matrix.qweight.shape[1] * 8 // QUANT_BLOCK_K // blocks
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=matrix.qweight.device)
    fields = matrix.qweight[:, :, None] >> shifts & (1 << bits) - 1
    return fields.view(rows, blocks, 4, bits, 2, 16 // bits).permute(0, 1, 3, 5, 2, 4).reshape(rows, -1)


def dequantize(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    if not matrix.qweight.is_cuda or dtype == torch.float32:
        return dequantize_reference(matrix, dtype)[:, : matrix.inputs].to(dtype)
    out = matrix.qweight.new_empty(len(matrix.qweight), matrix.inputs, dtype=dtype)
    kernels().dequantize(out, *matrix.arguments)
    return out


def dequantize_reference(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    rows, scales_zeros, per_row, tables = len(matrix.qweight), matrix.scales_zeros, matrix.per_row, matrix.tables
    match matrix.format:
        case QuantFormat.PLAIN:
            return matrix.qweight.flatten(1)
        case QuantFormat.INTEGERS if scales_zeros is not None:
            scales, zeros = scales_zeros.float().split(1, dim=2)
            return ((unpack_qweight(matrix).view(rows, scales_zeros.shape[1], -1) - zeros) * scales).flatten(1)
        case QuantFormat.ACT_ORDER if scales_zeros is not None and tables is not None:
            scales, zeros = (part.gather(1, tables[per_row].long()) for part in scales_zeros.float().unbind(2))
            return (unpack_qweight(matrix) - zeros) * scales
        case QuantFormat.FLOATS if scales_zeros is not None:
            return (
                unpack_qweight(matrix).view(FP8).float().view(rows, -1, QUANT_BLOCK_K) * scales_zeros[..., None]
            ).flatten(1)
        case QuantFormat.MXFP8 if scales_zeros is not None:
            values = unpack_qweight(matrix).view(FP8).float().view(*scales_zeros.shape, -1)
            return (values * (scales_zeros.int() << 23).view(torch.float32)[..., None]).flatten(1)
        case QuantFormat.MXFP4 | QuantFormat.NVFP4 if scales_zeros is not None:
            values = torch.tensor(FP4_VALUES, device=scales_zeros.device)[unpack_fp4(matrix).long()]
            scales = (
                torch.exp2(scales_zeros.float() - 127) if per_row is None else scales_zeros.view(FP8).float() * per_row
            )
            return (values.view(*scales.shape, -1) * scales.to(dtype)[..., None]).flatten(1)
        case QuantFormat.LUT if per_row is not None:
            return per_row.gather(1, unpack_qweight(matrix).long())
    assert per_row is not None and tables is not None
    books, entries = tables.shape[1:3]  # [sets, books, entries, 8]
    qweight, (scales, sets) = matrix.qweight.long() & 0xFFFF, per_row.T[:, :, None]
    vectors = [tables[sets.long(), book, qweight // entries**book % entries].float() for book in range(books)]
    return torch.stack(vectors).sum(0).flatten(1) * scales
