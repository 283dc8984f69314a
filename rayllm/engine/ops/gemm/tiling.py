"""Chooses how Hopper's GEMMs are tiled; see `kernels/gemm/pipeline.cuh`. No choice changes a bit of the result."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.rounding import ceil_div, round_up

# The widths of tile that each kernel is built for.
BLOCK_N = {False: (32, 48, 64, 96, 128, 160, 192, 224, 256), True: (32, 64, 128, 224, 256)}  # by gated
SMALL_M_BLOCK_N = range(16, 257, 16)
NARROW_BLOCK_N, NARROW_CHUNKS = (32, 48, 64), 4  # for FP8; see kernels/gemm/narrow.cuh
SPLIT_K_BLOCK_N = (64, 128)
BLOCK_FP8_BLOCK_N = (32, 64, 96, 128, 192, 224, 256)
GROUPED_BLOCK_N, GROUPED_FP8_BLOCK_N = (128, 256), (96, 128, 256)
SMALL_M = 32
MAX_STAGES = 16


class Tiling(NamedTuple):
    block_m: int  # tokens in a tile
    block_n: int  # rows of the weight in a tile
    k_chunks: int  # chunks of 128 bytes of K in a stage
    stages: int
    cluster: int  # neighbouring tiles that share the copies of one operand
    multicast_weights: bool  # else they share x


@cache
def choose_tiling(tokens: int, width: int, inputs: int, widths: Sequence[int]) -> Tiling:
    """`width` counts the rows of the weight, and a tile may have any of `widths` of them."""
    heights = sorted({8 * ceil_div(tokens, 8 * ceil_div(tokens, limit)) for limit in (64, 128)})
    shapes = [(block_m, block_n) for block_m in heights for block_n in reversed(widths)]
    block_m, block_n = min(
        shapes, key=lambda shape: waves(ceil_div(tokens, shape[0]), width, shape[1]) * cycles(*shape)
    )
    m_tiles = ceil_div(tokens, block_m)
    # Multicast saves power, but two tiles must then keep in step. Pairs along M share the larger operand.
    multicast = tokens > 128 and waves(m_tiles, width, block_n) > 1
    stages = choose_stages(block_m, block_n, inputs, few_tokens=tokens <= 64)
    return Tiling(block_m, block_n, *stages, 1 + multicast, multicast and m_tiles % 2 == 0)


@cache
def choose_grouped_tiling(block_m: int, m_tiles: int, width: int, inputs: int, widths: Sequence[int]) -> Tiling:
    block_n = choose_block_n(block_m, m_tiles, width, widths)
    return Tiling(block_m, block_n, *choose_stages(block_m, block_n, inputs, few_tokens=block_m <= SMALL_M), 1, False)


@cache
def choose_narrow_tiling(tokens: int, width: int) -> Tiling:
    block_m = round_up(tokens, 8)
    return narrow_tiling(block_m, choose_block_n(block_m, 1, width, NARROW_BLOCK_N))


def narrow_tiling(block_m: int, block_n: int) -> Tiling:
    return Tiling(block_m, block_n, NARROW_CHUNKS, count_stages(block_m, block_n, NARROW_CHUNKS, 196), 1, False)


def choose_block_n(block_m: int, m_tiles: int, width: int, widths: Sequence[int]) -> int:
    return min(reversed(widths), key=lambda block_n: waves(m_tiles, width, block_n) * cycles(block_m, block_n))


def waves(m_tiles: int, width: int, block_n: int) -> int:
    return ceil_div(m_tiles * ceil_div(width, block_n), kernels().num_sms())


def cycles(block_m: int, block_n: int) -> float:
    """For 16 of K: the slowest of the tensor cores, shared memory, and the way in from L2."""
    return max(ceil_div(block_m, 64) * max(block_n / 2, 16 + block_n / 4), 0.7 * (block_m + block_n))


def choose_stages(block_m: int, block_n: int, inputs: int, few_tokens: bool) -> tuple[int, int]:
    height = block_m + block_n
    # A narrow tile has few warps, and each stage costs them a wait that nothing hides.
    limits = (136, 192) if block_m <= SMALL_M else (64, 192)
    k_chunks = min(2 ** sum(height <= limit for limit in limits), ceil_div(inputs, 64))
    # Narrow tiles gain nothing from all of shared memory, and leave some to the kernels around them.
    kibibytes = 124 if block_n == 16 else 164 if height <= 96 else 208 if few_tokens else 225
    return k_chunks, count_stages(block_m, block_n, k_chunks, kibibytes)


def count_stages(block_m: int, block_n: int, k_chunks: int, kibibytes: int) -> int:
    return min((kibibytes * 8 - -block_m % 64) // (k_chunks * (block_m + block_n)), MAX_STAGES)
