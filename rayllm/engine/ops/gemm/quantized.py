"""Products with weights that stay packed. `kernels/gemm/dequantizers.cuh` describes the layouts."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.elementwise.fp8 import FP8
from rayllm.engine.ops.gemm.linear import FUSED_GATES, gated_linear, has_own_kernel, linear, own_linear
from rayllm.engine.rounding import ceil_div

BLOCK_INPUTS = 128
FILLING_ROWS = 20480  # about as many as keep a large card busy
LEAST_SPLIT_INPUTS = 512


class Coding(IntEnum):
    PLAIN = 0
    INTEGERS = 1
    SCATTERED = 2
    FLOATS = 3
    LOOKED_UP = 4
    ONE_BOOK = 5
    TWO_BOOKS = 6


@dataclass(frozen=True)
class Packed:
    coding: Coding
    inputs: int
    codes: Tensor  # [rows, ...]
    side: Tensor | None = None  # [rows, groups, 2] of scales and zeros; for floats, float32 [rows, blocks]
    of_rows: Tensor | None = None
    tables: Tensor | None = None

    @property
    def arguments(self) -> tuple[object, ...]:
        return int(self.coding), self.codes, self.side, self.of_rows, self.tables

    def select(self, rows: slice) -> "Packed":
        side, of_rows = (None if part is None else part[rows] for part in (self.side, self.of_rows))
        return replace(self, codes=self.codes[rows], side=side, of_rows=of_rows)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From uint8 [rows, inputs] to the kernels' layout, for 2, 4 or 8 bits."""
    blocks = F.pad(codes, (0, -codes.shape[1] % BLOCK_INPUTS)).view(len(codes), -1, bits, 16 // bits, 4, 2)
    fields = blocks.permute(0, 1, 4, 2, 5, 3).reshape(len(codes), -1, 8 // bits)  # lane, word, half, pair
    return (fields << torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)).sum(2, dtype=torch.uint8)


def unpack_codes(packed: Packed) -> Tensor:
    """The reverse, with the padding."""
    rows, blocks = len(packed.codes), ceil_div(packed.inputs, BLOCK_INPUTS)
    bits = packed.codes.shape[1] * 8 // BLOCK_INPUTS // blocks
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.codes.device)
    fields = packed.codes[:, :, None] >> shifts & (1 << bits) - 1
    return fields.view(rows, blocks, 4, bits, 2, 16 // bits).permute(0, 1, 3, 5, 2, 4).reshape(rows, -1)


def unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
    if not packed.codes.is_cuda or dtype == torch.float32:
        return unpack_reference(packed)[:, : packed.inputs].to(dtype)
    out = packed.codes.new_empty(len(packed.codes), packed.inputs, dtype=dtype)
    kernels().unpack_matrix(out, *packed.arguments)
    return out


def unpack_reference(packed: Packed) -> Tensor:
    rows, side, of_rows, tables = len(packed.codes), packed.side, packed.of_rows, packed.tables
    match packed.coding:
        case Coding.PLAIN:
            return packed.codes
        case Coding.INTEGERS if side is not None:
            scales, zeros = side.float().split(1, dim=2)
            return ((unpack_codes(packed).view(rows, side.shape[1], -1) - zeros) * scales).flatten(1)
        case Coding.SCATTERED if side is not None and tables is not None:
            scales, zeros = (part.gather(1, tables[of_rows].long()) for part in side.float().unbind(2))
            return (unpack_codes(packed) - zeros) * scales
        case Coding.FLOATS if side is not None:
            return (unpack_codes(packed).view(FP8).float().view(rows, -1, BLOCK_INPUTS) * side[..., None]).flatten(1)
        case Coding.LOOKED_UP if of_rows is not None:
            return of_rows.gather(1, unpack_codes(packed).long())
    assert of_rows is not None and tables is not None
    books, entries = tables.shape[1:3]  # [sets, books, entries, 8]
    codes, (scales, sets) = packed.codes.long() & 0xFFFF, of_rows.T[:, :, None]
    vectors = [tables[sets.long(), book, codes // entries**book % entries].float() for book in range(books)]
    return torch.stack(vectors).sum(0).flatten(1) * scales


def packed_linear(x: Tensor, packed: Packed, bias: Tensor | None, gate: Activation | None) -> Tensor:
    """With a gate, the rows are [gate; up]. Every way here gives a row the same bits."""
    if not uses_kernels(x) or not len(x):
        return unpacked_linear(x, packed, bias, gate, splits=1)
    if not has_own_kernel(len(packed.codes), packed.inputs) or packed.inputs % BLOCK_INPUTS:
        return decoding_linear(x, packed, bias, gate, len(x), len(packed.codes), tile_tokens(len(x)))
    product = fed_linear if len(x) <= most_fed_tokens(packed) else unpacked_linear
    return product(x, packed, bias, gate, count_splits(packed))


def most_fed_tokens(packed: Packed) -> int:
    """`fed_linear` decodes anew for every 32 tokens. Past this many, it pays to decode the whole matrix first."""
    if packed.coding not in (Coding.INTEGERS, Coding.FLOATS):
        return 64  # these look things up in tables
    takes_whole_bytes = packed.codes.shape[1] == packed.inputs
    return 96 if takes_whole_bytes else 160


def count_splits(packed: Packed) -> int:
    """Into how many parts the inputs are cut. That changes a sum's bits, so only the matrix's shape decides."""
    for splits in 4, 2:
        has_room = len(packed.codes) * splits <= FILLING_ROWS and packed.inputs >= splits * LEAST_SPLIT_INPUTS
        if has_room and packed.inputs % (splits * BLOCK_INPUTS) == 0:
            return splits
    return 1


def unpacked_linear(x: Tensor, packed: Packed, bias: Tensor | None, gate: Activation | None, splits: int) -> Tensor:
    matrix = unpack(packed, x.dtype)
    if splits > 1:
        out = own_linear(x, matrix, bias, None, fresh_weight=True, splits=splits)
        return out if gate is None else activate(out, gate, gated=True)
    if gate is None:
        return linear(x, matrix, bias, fresh_weight=True)
    return gated_linear(x, matrix, bias, gate, fresh_weight=True)


def fed_linear(x: Tensor, packed: Packed, bias: Tensor | None, gate: Activation | None, splits: int) -> Tensor:
    """Runs Hopper's kernel that decodes in registers."""
    out = empty_result(x, len(x), len(packed.codes), gate)
    kernels().fed_linear(out, x, *packed.arguments, bias, int(gate or 0), splits)
    return apply_unfused(out, gate)


def tile_tokens(tokens: int) -> int:
    return 8 if tokens <= 8 else 32


def decoding_linear(
    x: Tensor,
    packed: Packed,
    bias: Tensor | None,
    gate: Activation | None,
    results: int,
    width: int,
    tile: int,
    expert_lists: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """Runs the kernel for any GPU, and for experts. `width` counts the rows of one expert, or of the matrix."""
    out = empty_result(x, results, width, gate)
    kernels().packed_linear(out, x, *packed.arguments, bias, gate in FUSED_GATES, int(gate or 0), tile, *expert_lists)
    return apply_unfused(out, gate)


def empty_result(like: Tensor, rows: int, width: int, gate: Activation | None) -> Tensor:
    return like.new_empty(rows, width // 2 if gate in FUSED_GATES else width)


def apply_unfused(out: Tensor, gate: Activation | None) -> Tensor:
    """Applies a gate that the kernels do not."""
    return out if gate is None or gate in FUSED_GATES else activate(out, gate, gated=True)
