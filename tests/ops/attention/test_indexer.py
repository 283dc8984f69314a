from dataclasses import replace

import pytest
import torch

from rayllm.engine.ops.attention.indexer import select_positions, select_positions_reference
from rayllm.engine.ops.attention.plan import AttentionShape
from tests.ops.compare import noise
from tests.ops.scene import ROWS, batch_of, random_cache

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("heads", "size", "top_k"), [(64, 128, 700), (32, 128, 2048), (32, 32, 12)])
def test_it_selects_the_best_and_the_earlier_among_equals(dtype, heads, size, top_k):
    """Small whole numbers make every score exact, and many equal."""
    tables, cache = random_cache(AttentionShape(4, 1, 80, 64, latent=True, top_k=top_k, index_size=size), dtype)
    cache, batch = replace(cache, keys=cache.index_keys.round_()), batch_of(tables, ROWS)
    queries = noise(len(batch.positions), heads, size, dtype=dtype).round()
    weights = noise(len(queries), heads, dtype=dtype).round()
    filled = torch.arange(top_k, device="cuda") <= batch.positions[:, None]
    actual = select_positions(queries, weights, cache, batch)
    assert actual[filled].equal(select_positions_reference(queries, weights, cache, batch)[filled])
