import random

import pytest
import torch

from rayllm.engine.ops.recurrent.plan import CHUNK, SLAB_BYTES, RecurrentPlan, RecurrentShape, StateCache
from rayllm.engine.ops.recurrent.scan import Recurrence, recur
from rayllm.engine.rounding import ceil_div
from tests.ops.compare import noise
from tests.ops.scene import batch_of, random_tables, tokens_of

pytestmark = pytest.mark.gpu
LENGTHS = (1, 16, 17, 70, 330)
LAG = 9  # a state stays up to so far behind, as it does under drafts
RING = CHUNK + 3 + LAG
PLANES, PIECE_SLABS, FIRST_SLAB = 3, 4, 5
SHAPES = {
    "Qwen3.5": RecurrentShape(2, 6, 128, 128, delta=True),
    "small delta net": RecurrentShape(4, 8, 32, 32, delta=True),
    "Nemotron-H": RecurrentShape(2, 16, 128, 64, delta=False),
    "heads of 80": RecurrentShape(1, 4, 128, 80, delta=False),
    "small Mamba": RecurrentShape(2, 8, 32, 32, delta=False),
}


def random_weights(shape, dtype):
    conv, rates = noise(4, shape.conv_channels, dtype=dtype, scale=0.5), (noise(shape.heads, scale=2) - 3).exp()
    bias, skip = (None, None) if shape.delta else (noise(shape.conv_channels, dtype=dtype), noise(shape.heads))
    return Recurrence(conv, bias, rates, noise(shape.heads), skip, (0.0, torch.inf if shape.delta else 2.0))


def run(shape, x, weights, counts, on_kernels=True):
    """Gives the outputs of all positions. `counts` gives each row's tokens, and 0 leaves a row out."""
    tables = random_tables(ceil_div(FIRST_SLAB + shape.slabs(RING, x.itemsize), PLANES * PIECE_SLABS))
    pool = torch.full((PLANES, tables.pages.numel(), PIECE_SLABS * SLAB_BYTES), 255, dtype=torch.uint8, device="cuda")
    cache = StateCache(shape, pool, tables.pages, FIRST_SLAB, RecurrentPlan(RING, on_kernels))
    done, outputs = [0] * len(LENGTHS), [[] for _ in LENGTHS]
    while tuple(done) != LENGTHS:
        wanted = {slot: min(counts(), length - done[slot]) for slot, length in enumerate(LENGTHS)}
        if not (rows := {slot: (done[slot], count) for slot, count in wanted.items() if count}):
            continue
        for slot, (_, count) in rows.items():
            done[slot] += count
            tables.commits[slot] = max(done[slot] - counts() % (LAG + 1), 0) // CHUNK * CHUNK
        padding = 3 * on_kernels
        cache.plan.fill(batch := batch_of(tables, rows, padding, on_kernels))
        out = recur(torch.cat([tokens_of(x, rows), x[0, :padding]]), weights, cache, batch)
        for slot, piece in zip(rows, out.split([*(count for _, count in rows.values()), padding]), strict=False):
            outputs[slot].append(piece)
    return torch.cat([piece for own in outputs for piece in own])


@pytest.mark.parametrize("name", SHAPES)
def test_a_position_is_right_and_the_same_in_any_step(name, dtype):
    shape, rng = SHAPES[name], random.Random(0)
    x, weights = noise(len(LENGTHS), max(LENGTHS), shape.channels, dtype=dtype), random_weights(shape, dtype)
    whole, exact = run(shape, x, weights, lambda: 400), run(shape, x.float(), weights, lambda: 400, on_kernels=False)
    # The chunks' operands are rounded, as in any chunked form, and their errors add up along a head.
    errors = (whole - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.max() < 2 * torch.finfo(dtype).eps
    assert run(shape, x, weights, lambda: 1).equal(whole)
    assert run(shape, x, weights, lambda: rng.choice([0, 1, 2, 5, 16, 31, 90])).equal(whole)
