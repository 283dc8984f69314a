"""Streams stand for ranks, since kernels of one process can wait for one another."""

import pytest
import torch

from rayllm.engine.ops.distributed.custom_all_reduce import CustomAllReduce, inbox_bytes
from rayllm.engine.ops.distributed.ordered_sum import ordered_sum, ordered_sum_reference
from rayllm.engine.ops.elementwise.norm import Norm, normalize
from tests.ops.compare import noise

pytestmark = pytest.mark.gpu


def make_ranks(count, patience_s):
    inboxes = torch.zeros(count, inbox_bytes(), dtype=torch.uint8, device="cuda")
    addresses = [inbox.data_ptr() for inbox in inboxes]
    return inboxes, [(CustomAllReduce(rank, addresses, patience_s), torch.cuda.Stream()) for rank in range(count)]


def test_sum_in_order(dtype):
    parts = noise(5, 7, 328, dtype=dtype)
    assert ordered_sum(parts).equal(ordered_sum_reference(parts))


@pytest.mark.parametrize(("count", "size"), [(2, 8192), (3, 328), (4, 4096)])
def test_every_rank_gets_the_ordered_sum_alone_and_in_a_norm(dtype, count, size):
    _inboxes, ranks = make_ranks(count, patience_s=5)
    norm = Norm(noise(size, dtype=dtype), None, 1e-5, False)
    # A kernel's first launch loads it, which waits for those that run.
    _inbox, ((alone, _),) = make_ranks(1, patience_s=5)
    normalize(alone(noise(1, size, dtype=dtype)), norm, summed_by=alone)
    for rows in 1, 7, 7, 2, 16:
        terms, stream_before = noise(count, rows, size, dtype=dtype), noise(rows, size, dtype=dtype)
        total, residuals = ordered_sum(terms), stream_before.repeat(count, 1, 1)
        expected, normed = normalize(total, norm, stream_before), torch.empty_like(terms)
        torch.cuda.synchronize()
        for rank, (all_reduce, stream) in enumerate(ranks):
            with torch.cuda.stream(stream):
                normalize(terms[rank], norm, residuals[rank], normed[rank], summed_by=all_reduce)
                all_reduce(terms[rank])
        torch.cuda.synchronize()
        for rank in range(count):
            assert terms[rank].equal(total) and normed[rank].equal(expected) and residuals[rank].equal(stream_before)


def test_with_a_limit_on_its_patience_a_rank_does_not_wait_for_ever():
    _inboxes, ((all_reduce, _), _) = make_ranks(2, patience_s=0.01)
    x = noise(3, 64, dtype=torch.half)
    assert all_reduce(x.clone()).equal(x)
