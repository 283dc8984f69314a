from dataclasses import replace

import pytest
import torch

from rayllm.engine.ops.attention.paged_attention import AttentionParams, paged_attention, paged_attention_reference
from rayllm.engine.ops.attention.plan import SHORT_TOKENS, AttentionShape
from rayllm.engine.ops.elementwise.fp8 import DYNAMIC
from tests.ops.compare import assert_quantized, assert_rounded, noise
from tests.ops.scene import LONGEST, ROWS, batch_of, random_cache, tokens_of

pytestmark = pytest.mark.gpu
HEADS = [(8, 2, 128), (48, 1, 64), (4, 4, 64), (9, 3, 64), (7, 1, 128), (4, 4, 32), (3, 3, 80), (4, 2, 96), (6, 1, 256)]
LATENT = AttentionShape(16, 1, 576, 512, latent=True)
SHAPES = [AttentionShape(*heads, heads[2]) for heads in HEADS] + [
    AttentionShape(32, 2, 256, 256),
    AttentionShape(8, 2, 192, 128),
    AttentionShape(4, 2, 48, 32),
    AttentionShape(8, 1, 512, 512),
    LATENT,
    replace(LATENT, heads=128),
    AttentionShape(4, 1, 80, 64, latent=True),
]


def name_of(shape):
    return f"{shape.heads}/{shape.kv_heads} heads of {shape.head_size}/{shape.value_size}"


class Scene:
    def __init__(self, shape, dtype=torch.bfloat16, block_size=16, fp8=False):
        self.tables, self.cache = random_cache(shape, dtype, block_size, fp8)
        self.queries = noise(len(ROWS), LONGEST, shape.heads + 1, shape.head_size, dtype=dtype, scale=2)
        self.selected = None
        if shape.top_k:
            blocks = torch.arange(LONGEST, device="cuda") // shape.sparse_block
            behind = blocks[:, None, None] - blocks.unique()
            scores = noise(len(ROWS), LONGEST, shape.kv_heads, behind.shape[2]).masked_fill_(behind < 0, -torch.inf)
            if shape.sparse_block > 1:
                scores.masked_fill_(behind == 0, torch.inf)
            self.selected = scores.topk(shape.top_k // shape.sparse_block).indices.sort().values.int()

    def attend(self, rows, params, exact=False, short=False, **options):
        queries, batch = tokens_of(self.queries, rows)[:, :-1], replace(batch_of(self.tables, rows), short=short)
        selected = None if self.selected is None else tokens_of(self.selected, rows)
        if exact:
            own = batch.positions[:, None, None] // self.cache.shape.sparse_block
            within = None if selected is None else selected.minimum(own)
            return paged_attention_reference(queries.float(), self.cache, batch, params, within)
        self.cache.plan.fill(batch, self.cache.block_table)
        return paged_attention(queries, self.cache, batch, params, selected, **options)

    def check(self, **options):
        params = AttentionParams(self.cache.shape.head_size**-0.5, **options)
        together = self.attend(ROWS, params)
        assert_rounded(together, self.attend(ROWS, params, exact=True), roundings=4)
        pieces = together.split([count for _, count in ROWS.values()])
        for (slot, (computed, count)), whole in zip(ROWS.items(), pieces, strict=True):
            for skipped in {0, count // 3, max(count - 3, 0), count - 1}:
                for short in {False, count - skipped <= SHORT_TOKENS}:
                    alone = self.attend({slot: (computed + skipped, count - skipped)}, params, short=short)
                    assert alone.equal(whole[skipped:]), (computed, count, skipped, short)


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_a_position_is_right_and_the_same_in_any_step(shape, dtype):
    Scene(shape, dtype).check()


@pytest.mark.parametrize("shape", [*(AttentionShape(4, 2, n, n) for n in (64, 96, 128, 256)), LATENT], ids=name_of)
@pytest.mark.parametrize("block_size", [8, 32, 128])
def test_block_sizes(block_size, shape):
    Scene(shape, block_size=block_size).check()


@pytest.mark.parametrize("size", [96, 128, 256])
@pytest.mark.parametrize(("window", "chunked"), [(5, False), (600, False), (12, True), (640, True)])
def test_windows_with_a_cap(size, window, chunked):
    Scene(AttentionShape(6, 2, size, size, window, chunked)).check(soft_cap=3.0)


@pytest.mark.parametrize("size", [64, 96])
@pytest.mark.parametrize("window", [0, 128])
def test_slopes_and_sinks(size, window):
    scene = Scene(AttentionShape(6, 2, size, size, window))
    scene.check(alibi_slopes=torch.logspace(-1, -8, 6, base=2, device="cuda"))
    scene.check(sinks=noise(6, scale=4), output_scale=0.7)


@pytest.mark.parametrize("top_k", [12, 700])
@pytest.mark.parametrize("shape", [LATENT, SHAPES[-1]], ids=name_of)
def test_sparse_attention(shape, top_k):
    Scene(replace(shape, top_k=top_k, index_size=128)).check()


@pytest.mark.parametrize(("block", "top"), [(8, 3), (128, 7)])
@pytest.mark.parametrize("fp8", [False, True])
def test_block_sparse_attention(fp8, block, top):
    shape = AttentionShape(32, 2, 128, 128, top_k=block * top, sparse_block=block, index_size=128)
    Scene(shape, fp8=fp8).check(cache_scales=(0.05, 0.3) if fp8 else (1.0, 1.0))


def check_cascade(scene, **options):
    """Two families of rows, interleaved. In one, some share more than the rest, and one ends within the prefix."""
    pages, block_size = scene.tables.pages, scene.tables.block_size
    for slot, source, shared in (2, 0, 2048), (4, 0, 1100), (6, 0, 2048), (8, 0, 600), (3, 1, 1024), (5, 1, 1600):
        pages[slot, : shared // block_size] = pages[source, : shared // block_size]
    lengths = (2100, 1), (1700, 2), (2048, 1), (1024, 3), (2200, 1), (1535, 2), (900, 1), (2000, 1), (2000, 70), (9, 1)
    rows, params = dict(enumerate(lengths)), AttentionParams(scene.cache.shape.head_size**-0.5, **options)
    together, plan = scene.attend(rows, params), scene.cache.plan
    *_, readers, cascade_items = plan.counts.tolist()
    assert (cascade_items < readers) == (plan.item_tokens > 1)
    assert_rounded(together, scene.attend(rows, params, exact=True), roundings=4)
    assert together.equal(torch.cat([scene.attend({slot: row}, params) for slot, row in rows.items()]))


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
@pytest.mark.parametrize("small", [0, 64])
def test_rows_with_one_prefix_read_it_together_and_keep_their_bits(shape, small, monkeypatch):
    monkeypatch.setattr("rayllm.engine.ops.attention.plan.SMALL_CASCADE", small)
    check_cascade(Scene(shape))


@pytest.mark.parametrize("size", [64, 96])
def test_a_cascade_with_every_option(size):
    shape, slopes = AttentionShape(6, 2, size, size), torch.logspace(-1, -8, 6, base=2, device="cuda")
    check_cascade(Scene(shape, block_size=128), alibi_slopes=slopes, sinks=noise(6, scale=4), soft_cap=3.0)
    check_cascade(Scene(shape, torch.float16, block_size=8, fp8=True), cache_scales=(0.05, 0.3))


@pytest.mark.parametrize("heads", [(32, 8, 128), (8, 8, 64)])
@pytest.mark.parametrize("window", [0, 200])
def test_a_short_step_keeps_the_bits_of_a_large_one(heads, window):
    """It has a kernel of its own. Here that gets a cascade, more items than clusters, and windows across a split."""
    scene, params = Scene(AttentionShape(*heads, heads[2], window)), AttentionParams(0.1)
    scene.tables.pages[1, :64] = scene.tables.pages[0, :64]
    rows = {0: (2100, 1), 1: (1535, 2), 2: (1030, 1)}
    assert scene.attend(rows, params, short=True).equal(scene.attend(rows | {3: (0, 70)}, params)[:4])


@pytest.mark.parametrize(("size", "block_size"), [(64, 8), (128, 16), (128, 128), (80, 16), (256, 16)])
def test_an_fp8_cache(dtype, size, block_size):
    Scene(AttentionShape(4, 2, size, size), dtype, block_size, fp8=True).check(cache_scales=(0.05, 0.3))


@pytest.mark.parametrize("scale", [DYNAMIC, 0.004])
@pytest.mark.parametrize("shape", [AttentionShape(8, 2, 128, 128), AttentionShape(3, 3, 80, 80)], ids=name_of)
def test_quantizing_rows_that_were_split_and_rows_that_were_not(shape, dtype, scale):
    scene, params = Scene(shape, dtype), AttentionParams(0.1)
    for rows in ROWS, {0: (15, 1), 3: (1900, 3)}:
        quantized = scene.attend(rows, params, fp8_scale=scale)
        assert 0 < scene.cache.plan.counts[1] < len(quantized)
        assert_quantized(quantized, scene.attend(rows, params), scale)
