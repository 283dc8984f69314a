import pytest
import torch

from rayllm.engine.ops.gemm.batched import batched_linear
from tests.ops.compare import assert_rounded, noise

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("outputs", "inputs"), [(576, 192), (128, 512), (256, 512), (64, 32), (48, 64)])
def test_a_row_is_right_and_the_same_in_any_batch(dtype, outputs, inputs):
    x, weights = noise(6000, 16, inputs + 16, dtype=dtype)[..., 16:], noise(16, outputs, inputs, dtype=dtype)
    whole = batched_linear(x, weights)
    assert_rounded(whole, torch.einsum("thk,hnk->thn", x.double(), weights.double()))
    for tokens in 1, 7, 33, 130, 700, 1400:
        assert batched_linear(x[-tokens:], weights).equal(whole[-tokens:]), tokens
