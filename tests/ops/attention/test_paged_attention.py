from functools import partial

import numpy as np
import pytest
import torch

from rayllm.engine.ops.attention.paged_attention import AttentionParams, paged_attention, paged_attention_reference
from rayllm.engine.ops.attention.plan import AttentionPlan
from rayllm.engine.ops.attention.rope import Rotary, rope_and_cache, rope_and_cache_reference
from rayllm.engine.ops.cache.batch import prepare_inputs, prepare_inputs_reference
from rayllm.engine.ops.elementwise.fp8 import DYNAMIC, to_fp8
from rayllm.engine.worker.slots import Slots
from tests.ops.compare import assert_quantized, assert_rounded, integers, noise

pytestmark = pytest.mark.gpu
LONGEST = 2200
ROWS = [(0, 1), (0, 37), (15, 1), (511, 2), (512, 1), (1900, 1), (700, 300), (0, 1100), (1300, 5), (127, 130)]
HEADS = [(8, 2, 128), (48, 1, 64), (4, 4, 64), (9, 3, 64), (7, 1, 128), (4, 4, 32), (3, 3, 80), (4, 2, 96), (4, 2, 256)]


class Scene:
    """Sequences with shuffled blocks in a cache of noise."""

    def __init__(self, heads, kv_heads, size, dtype, block_size=16):
        self.tables = tables = Slots(len(ROWS), LONGEST, block_size, torch.device("cuda")).tables
        tables.blocks.copy_(torch.randperm(tables.blocks.numel()).view_as(tables.blocks))
        tables.tokens.random_(1000)
        tables.adapters.random_(-1, 3)
        self.cache = noise(2, tables.blocks.numel(), kv_heads, block_size, size, dtype=dtype)
        self.queries = noise(len(ROWS), LONGEST, heads + 1, size, dtype=dtype, scale=2)
        self.plan = AttentionPlan(heads, kv_heads, size, block_size, 4096, torch.device("cuda"))

    def rows(self, rows):
        """`rows` maps a slot to its computed positions and its width."""
        for slot, (num_computed_tokens, _) in rows.items():
            self.tables.num_computed_tokens[slot] = num_computed_tokens
        return integers(list(rows)), integers(np.cumsum([0] + [width for _, width in rows.values()]))

    def batch(self, rows, padding=0):
        slots, starts = self.rows(rows)
        return prepare_inputs(self.tables, slots, starts, int(starts[-1]) + padding, self.plan, adapted=True)

    def paged_attention(self, rows, scoring, function=paged_attention):
        queries = torch.cat([self.queries[slot, start : start + width] for slot, (start, width) in rows.items()])
        queries = queries.float() if function is paged_attention_reference else queries
        return function(queries[:, :-1], self.cache, self.batch(rows), scoring)


def check(scene, scoring):
    rows = dict(enumerate(ROWS))
    together = scene.paged_attention(rows, scoring)
    assert_rounded(together, scene.paged_attention(rows, scoring, paged_attention_reference), roundings=4)
    for (slot, (num_computed_tokens, width)), whole in zip(
        rows.items(), together.split([w for _, w in ROWS]), strict=True
    ):
        for skipped in {0, width // 3, max(width - 3, 0), width - 1}:
            alone = scene.paged_attention({slot: (num_computed_tokens + skipped, width - skipped)}, scoring)
            assert alone.equal(whole[skipped:]), (num_computed_tokens, width, skipped)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_a_position_is_right_and_the_same_in_any_step(heads, dtype):
    check(Scene(*heads, dtype), AttentionParams(heads[2] ** -0.5))


@pytest.mark.parametrize("size", [64, 96, 128])
@pytest.mark.parametrize("block_size", [8, 32, 128])
def test_block_sizes(block_size, size):
    check(Scene(4, 2, size, torch.bfloat16, block_size), AttentionParams(size**-0.5))


@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize(("window", "cap", "alibi"), [(5, 0, False), (600, 3.0, False), (0, 0, True)])
def test_windows_caps_and_slopes(window, cap, alibi, size):
    slopes = torch.logspace(-1, -8, 6, base=2, device="cuda") if alibi else None
    check(Scene(6, 2, size, torch.bfloat16), AttentionParams(0.1, window, cap, slopes))


@pytest.mark.parametrize("scale", [DYNAMIC, 0.004])
@pytest.mark.parametrize("heads", [(8, 2, 128), (3, 3, 80)], ids=str)
def test_quantizing_rows_that_were_split_and_rows_that_were_not(heads, dtype, scale):
    scene, scoring = Scene(*heads, dtype), AttentionParams(0.1)
    for rows in dict(enumerate(ROWS)), {0: (15, 1), 3: (1900, 3)}:
        quantized = scene.paged_attention(rows, scoring, partial(paged_attention, fp8_scale=scale))
        assert 0 < scene.plan.counts[1] < len(quantized)
        assert_quantized(quantized, scene.paged_attention(rows, scoring), scale)


def test_advance_and_its_padding():
    scene, rows = Scene(4, 4, 64, torch.half), dict(enumerate(ROWS))
    expected = prepare_inputs_reference(scene.tables, *scene.rows(rows))
    num_computed_tokens = scene.tables.num_computed_tokens.clone()
    batch = scene.batch(rows, padding=5)
    actual = torch.stack([batch.token_ids, batch.positions, batch.slot_mapping, batch.adapters])
    assert actual[:, :-5].equal(expected)
    assert actual[:, -5:].T.tolist() == [[0, 0, -1, -1]] * 5
    assert scene.tables.num_computed_tokens.equal(num_computed_tokens)


@pytest.mark.parametrize(("pairs", "interleaved"), [(0, False), (40, False), (16, False), (10, True)])
def test_rope_and_the_cache_write(dtype, pairs, interleaved):
    scene = Scene(9, 3, 80, dtype)
    batch = scene.batch(dict(enumerate(ROWS)))
    rotary = Rotary(noise(LONGEST, 2, pairs), interleaved) if pairs else None
    qkv = noise(len(batch.positions), 15, 80, dtype=dtype)
    exact, exact_cache = qkv.float(), scene.cache.float()
    rope_and_cache_reference(exact, rotary, batch, exact_cache)
    assert_rounded(rope_and_cache(qkv, rotary, batch, scene.cache), exact[:, :9])
    assert_rounded(scene.cache, exact_cache)


@pytest.mark.parametrize(("size", "block_size"), [(64, 8), (128, 16), (128, 128), (80, 16)])
def test_an_fp8_cache(dtype, size, block_size):
    scene = Scene(4, 2, size, dtype, block_size)
    scene.cache = to_fp8(scene.cache * 20).view(torch.uint8)
    check(scene, AttentionParams(size**-0.5, cache_scales=(0.05, 0.3)))
    batch, expected = scene.batch(dict(enumerate(ROWS))), scene.cache.clone()
    qkv = noise(len(batch.positions), 8, size, dtype=dtype)
    rope_and_cache_reference(qkv, None, batch, expected, (0.004, 0.3))
    rope_and_cache(qkv, None, batch, scene.cache, (0.004, 0.3))
    assert scene.cache.equal(expected)
