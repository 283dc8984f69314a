"""Chooses how `kernels/linear_hopper.cu` cuts a product. No choice changes a bit of the result."""

from functools import cache
from typing import NamedTuple

from rayllm.engine.ops.extension import kernels

COLUMNS = {False: (32, 48, 64, 96, 128, 160, 192, 256), True: (32, 64, 96, 128, 224, 256)}  # by gated
SHARED_BYTES = 225 << 10
MOST_STAGES = 16


class Tiling(NamedTuple):
    rows: int  # tokens in a tile
    columns: int  # rows of the weight in a tile
    depth: int  # chunks of 128 bytes of inputs in a stage
    stages: int
    cluster: int  # neighbouring tiles that share the copies of one operand
    share_weights: bool  # else they share x
    prefetch_steps: int


@cache
def choose_tiling(tokens: int, width: int, inputs: int, gated: bool) -> Tiling:
    """`width` counts the rows of the weight."""
    processors = kernels().multiprocessors()

    def cycles(shape: tuple[int, int]) -> float:
        rows, columns = shape
        waves = ceil_div(ceil_div(tokens, rows) * ceil_div(width, columns), processors)
        warpgroups = ceil_div(rows, 64)
        return waves * max(warpgroups * max(columns / 2, 16 + columns / 4), 0.6 * (rows + columns))

    heights = {8 * ceil_div(tokens, 8 * ceil_div(tokens, most)) for most in (64, 128)}
    rows, columns = min(((rows, columns) for rows in heights for columns in COLUMNS[gated]), key=cycles)
    depth = 2 if rows + columns <= 96 else 1
    memory = SHARED_BYTES // 2 - 2048 if tokens <= 32 else SHARED_BYTES
    stages = min(memory // (depth * (rows + columns) * 128), MOST_STAGES)
    return Tiling(rows, columns, depth, stages, 2 if tokens > 16 else 1, tokens > rows, 0)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
