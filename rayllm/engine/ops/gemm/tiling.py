"""Chooses how Hopper's products are cut; see `kernels/gemm/pipeline.cuh`. No choice changes a bit of the result."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.rounding import ceil_div

# The widths of tile that each kernel is built for.
BLOCK_N = {False: (32, 48, 64, 96, 128, 160, 192, 224, 256), True: (32, 64, 128, 224, 256)}  # by gated
SMALL_M_BLOCK_N = range(16, 257, 16)
SPLIT_K_BLOCK_N = (64, 128)
SMALL_M = 32
MAX_STAGES = 16


class Tiling(NamedTuple):
    block_m: int  # tokens in a tile
    block_n: int  # rows of the weight in a tile
    k_chunks: int  # chunks of 128 bytes of inputs in a stage
    stages: int
    cluster: int  # neighbouring tiles that share the copies of one operand
    multicast_weights: bool  # else they share x


@cache
def choose_tiling(tokens: int, width: int, inputs: int, widths: Sequence[int]) -> Tiling:
    """`width` counts the rows of the weight, and a tile may have any of `widths` of them."""
    num_sms = kernels().num_sms()

    def waves(block_m: int, block_n: int) -> int:
        return ceil_div(ceil_div(tokens, block_m) * ceil_div(width, block_n), num_sms)

    def cycles(shape: tuple[int, int]) -> float:
        """For 16 inputs: the slowest of the tensor cores, shared memory, and the way in from L2."""
        block_m, block_n = shape
        return waves(*shape) * max(
            ceil_div(block_m, 64) * max(block_n / 2, 16 + block_n / 4), 0.7 * (block_m + block_n)
        )

    heights = sorted({8 * ceil_div(tokens, 8 * ceil_div(tokens, most)) for most in (64, 128)})
    block_m, block_n = min(((block_m, block_n) for block_m in heights for block_n in reversed(widths)), key=cycles)
    height = block_m + block_n
    k_chunks = min(4 if height <= 64 else 2 if height <= 192 else 1, ceil_div(inputs, 64))
    # Narrow tiles gain nothing from all of shared memory, and leave some to the small kernels around them.
    kibibytes = 160 if height <= 96 else 208 if tokens <= 64 else 225
    stages = min((kibibytes * 8 - -block_m % 64) // (k_chunks * height), MAX_STAGES)
    # Sharing copies saves power, but two tiles must then keep in step.
    shares = tokens > 128 and waves(block_m, block_n) > 1
    pairs_down = ceil_div(tokens, block_m) % 2 == 0  # then they share the weights, which are the larger operand
    return Tiling(block_m, block_n, k_chunks, stages, 1 + shares, shares and pairs_down)
