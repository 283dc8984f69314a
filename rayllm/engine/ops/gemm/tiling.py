"""Chooses how Hopper's products are cut; see `kernels/gemm/pipeline.cuh`. No choice changes a bit of the result."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.rounding import ceil_div

# The widths of tile that each kernel is built for.
COLUMNS = {False: (32, 48, 64, 96, 128, 160, 192, 224, 256), True: (32, 64, 128, 224, 256)}  # by gated
THIN_COLUMNS = range(16, 257, 16)
SPLIT_COLUMNS = (64, 128)
MOST_THIN_ROWS = 32
MOST_STAGES = 16


class Tiling(NamedTuple):
    rows: int  # tokens in a tile
    columns: int  # rows of the weight in a tile
    depth: int  # chunks of 128 bytes of inputs in a stage
    stages: int
    cluster: int  # neighbouring tiles that share the copies of one operand
    share_weights: bool  # else they share x


@cache
def choose_tiling(tokens: int, width: int, inputs: int, widths: Sequence[int]) -> Tiling:
    """`width` counts the rows of the weight, and a tile may have any of `widths` of them."""
    processors = kernels().multiprocessors()

    def waves(rows: int, columns: int) -> int:
        return ceil_div(ceil_div(tokens, rows) * ceil_div(width, columns), processors)

    def cycles(shape: tuple[int, int]) -> float:
        """For 16 inputs: the slowest of the tensor cores, shared memory, and the way in from L2."""
        rows, columns = shape
        return waves(*shape) * max(ceil_div(rows, 64) * max(columns / 2, 16 + columns / 4), 0.7 * (rows + columns))

    heights = sorted({8 * ceil_div(tokens, 8 * ceil_div(tokens, most)) for most in (64, 128)})
    rows, columns = min(((rows, columns) for rows in heights for columns in reversed(widths)), key=cycles)
    height = rows + columns
    depth = min(4 if height <= 64 else 2 if height <= 192 else 1, ceil_div(inputs, 64))
    # Narrow tiles gain nothing from all of shared memory, and leave some to the small kernels around them.
    kibibytes = 160 if height <= 96 else 208 if tokens <= 64 else 225
    stages = min((kibibytes * 8 - -rows % 64) // (depth * height), MOST_STAGES)
    # Sharing copies saves power, but two tiles must then keep in step.
    shares = tokens > 128 and waves(rows, columns) > 1
    pairs_down = ceil_div(tokens, rows) % 2 == 0  # then they share the weights, which are the larger operand
    return Tiling(rows, columns, depth, stages, 1 + shares, shares and pairs_down)
