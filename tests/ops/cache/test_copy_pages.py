import pytest
import torch

from rayllm.engine.ops.cache.copy_pages import copy_pages
from tests.ops.compare import integers

pytestmark = pytest.mark.gpu


def test_pages_go_to_the_host_and_back_and_across_the_device():
    pool = torch.randint(256, (3, 9, 41 * 1024 + 16), dtype=torch.uint8, device="cuda")
    host, expected = torch.empty(3, 5, pool.shape[2], dtype=torch.uint8, pin_memory=True), pool.clone()
    expected[:, [0, 4, 5]] = pool[:, [2, 8, 3]]
    copy_pages(pool, host, integers([(8, 1), (2, 4)]), on_kernels=True)
    copy_pages(host, pool, integers([(1, 4), (4, 0)]), on_kernels=True)
    copy_pages(pool, pool, integers([(3, 5)]), on_kernels=True)
    assert pool.equal(expected)
