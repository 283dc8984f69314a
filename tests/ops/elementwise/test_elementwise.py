"""The kernels that work on one row at a time."""

import pytest

from rayllm.engine.ops.elementwise.activation import Activation, act_and_mul_reference, activate
from rayllm.engine.ops.elementwise.norm import Norm, normalize, normalize_reference
from tests.ops.compare import assert_rounded, noise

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


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", Activation)
def test_activation(dtype, activation, gated):
    x = noise(9, 4112, dtype=dtype, scale=4)
    assert_rounded(
        activate(x, activation, gated),
        act_and_mul_reference(*(x.float().chunk(2, 1) if gated else (x.float(), None)), activation),
    )
