"""The kernels that work on one row at a time, and the block copy."""

from itertools import pairwise

import pytest
import torch

from rayllm.engine.ops.cache.copy_pages import copy_blocks
from rayllm.engine.ops.elementwise.activation import Activation, activate, activate_reference
from rayllm.engine.ops.elementwise.norm import Norm, normalize, normalize_heads, normalize_reference
from rayllm.engine.ops.elementwise.ordered_sum import ordered_sum, ordered_sum_reference
from rayllm.engine.ops.gemm.lora import LoRAWeights, expand, expand_reference, shrink, shrink_reference
from tests.ops.compare import assert_rounded, integers, noise

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("size", [8, 576, 4104, 16384])
def test_norm(dtype, size, centered):
    norm = Norm(noise(size, dtype=dtype), noise(size, dtype=dtype) if centered else None, 1e-5, centered, 1.0)
    x, residual = noise(13, size, dtype=dtype) + 1, noise(13, size, dtype=dtype)
    assert_rounded(normalize(x, norm), normalize_reference(x.float(), norm))
    total = x + residual
    assert normalize(x, norm, residual).equal(normalize(total, norm))
    assert residual.equal(total)


def test_norm_of_some_heads(dtype):
    x, norm = noise(11, 7, 96, dtype=dtype), Norm(noise(5, 96, dtype=dtype), None, 1e-6, False)
    exact = torch.cat([normalize_reference(x[:, :5].float(), norm), x[:, 5:]], 1)
    normalize_heads(x[:, :5], norm)
    assert_rounded(x, exact)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", Activation)
def test_activation(dtype, activation, gated):
    x = noise(9, 4112, dtype=dtype, scale=4)
    assert_rounded(activate(x, activation, gated), activate_reference(x.float(), activation, gated))


def test_sum_in_order(dtype):
    parts = noise(5, 7, 328, dtype=dtype)
    assert ordered_sum(parts).equal(ordered_sum_reference(parts))


def test_blocks_go_to_the_host_and_back(dtype):
    cache = noise(3, 2, 9, 3, 8, 40, dtype=dtype)
    host, expected = torch.empty(3, 2, 5, 3, 8, 40, dtype=dtype, pin_memory=True), cache.clone()
    expected[:, :, [0, 4]] = cache[:, :, [2, 8]]
    copy_blocks(cache, host, integers([(8, 1), (2, 4)]))
    copy_blocks(host, cache, integers([(1, 4), (4, 0)]))
    assert cache.equal(expected)


@pytest.mark.parametrize("ends", [(264,), (512, 1024), (264, 528), (200, 240, 280)], ids=str)
def test_adapters_are_right_and_the_same_in_any_batch(dtype, ends):
    down, up = noise(3, len(ends), 32, 1000, dtype=dtype, scale=0.03), noise(3, ends[-1], 32, dtype=dtype)
    down[1, :, 16:] = up[1, :, 16:] = down[2] = up[2] = 0
    lora = LoRAWeights(down.flatten(1, 2), up, integers([32, 16, 0]), ends)
    x, base = noise(525, 1000, dtype=dtype), noise(525, ends[-1], dtype=dtype)
    adapters = torch.randint(-1, 3, (525,), dtype=torch.int32, device="cuda")
    exact, whole = base.float(), base.clone()
    expand_reference(exact, shrink_reference(x.float(), lora, adapters), lora, adapters)
    expand(whole, shrink(x, lora, adapters), lora, adapters)
    assert_rounded(whole, exact, roundings=3)
    if ends[-1] % 16 == 0:
        for gate in Activation:
            gated = expand(base.clone(), shrink(x, lora, adapters), lora, adapters, gate)
            assert gated.equal(activate(whole, gate, gated=True)), gate
    for start, end in pairwise([*range(20), 45, 525]):
        some = slice(start, end)
        expand(base[some], shrink(x[some], lora, adapters[some]), lora, adapters[some])
    assert base.equal(whole)


def test_an_adapter_that_is_not_finite_harms_only_its_own_tokens(dtype):
    lora = LoRAWeights(noise(6, 16, 64, dtype=dtype), noise(6, 64, 16, dtype=dtype), integers([16] * 6), (64,))
    x, base, adapters = noise(14, 64, dtype=dtype), noise(14, 64, dtype=dtype), integers([*range(-1, 6)] * 2)
    expected = expand(base.clone(), shrink(x, lora, adapters), lora, adapters, Activation.SILU)
    lora.up[2] = lora.down[2] = torch.nan
    actual = expand(base, shrink(x, lora, adapters), lora, adapters, Activation.SILU)
    assert actual[adapters != 2].equal(expected[adapters != 2]) and actual[adapters == 2].isnan().all()
