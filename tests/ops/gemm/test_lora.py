from itertools import pairwise

import pytest
import torch

from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.gemm.lora import LoRAWeights, expand_reference, lora_linear, shrink_reference
from tests.ops.compare import assert_rounded, integers, noise

pytestmark = pytest.mark.gpu


def apply(base, x, lora, adapters, gate=None):
    return lora_linear(x, lambda _: base, lora, adapters, gate)


@pytest.mark.parametrize("ends", [(264,), (512, 1024), (264, 528), (200, 240, 280)], ids=str)
def test_adapters_are_right_and_the_same_in_any_batch(dtype, ends):
    down, up = noise(3, len(ends), 32, 1000, dtype=dtype, scale=0.03), noise(3, ends[-1], 32, dtype=dtype)
    down[1, :, 16:] = up[1, :, 16:] = down[2] = up[2] = 0
    lora = LoRAWeights(down.flatten(1, 2), up, integers([32, 16, 0]), ends)
    x, base = noise(525, 1000, dtype=dtype), noise(525, ends[-1], dtype=dtype)
    adapters = torch.randint(-1, 3, (525,), dtype=torch.int32, device="cuda")
    exact, whole = base.float(), base.clone()
    expand_reference(exact, shrink_reference(x.float(), lora, adapters), lora, adapters)
    apply(whole, x, lora, adapters)
    assert_rounded(whole, exact, roundings=3)
    if ends[-1] % 16 == 0:
        for gate in Activation:
            gated = apply(base.clone(), x, lora, adapters, gate)
            assert gated.equal(activate(whole, gate, gated=True)), gate
    for start, end in pairwise([*range(20), 45, 525]):
        some = slice(start, end)
        apply(base[some], x[some], lora, adapters[some])
    assert base.equal(whole)


def test_an_adapter_that_is_not_finite_harms_only_its_own_tokens(dtype):
    lora = LoRAWeights(noise(6, 16, 64, dtype=dtype), noise(6, 64, 16, dtype=dtype), integers([16] * 6), (64,))
    x, base, adapters = noise(14, 64, dtype=dtype), noise(14, 64, dtype=dtype), integers([*range(-1, 6)] * 2)
    expected = apply(base.clone(), x, lora, adapters, Activation.SILU)
    lora.up[2] = lora.down[2] = torch.nan
    actual = apply(base, x, lora, adapters, Activation.SILU)
    assert actual[adapters != 2].equal(expected[adapters != 2]) and actual[adapters == 2].isnan().all()
