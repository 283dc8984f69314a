import pytest

from rayllm.engine.ops.recurrent.gated_norm import GatedNorm, gated_norm, gated_norm_reference
from tests.ops.compare import assert_rounded, noise

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("group_size", "gate_first"), [(32, False), (128, False), (512, True), (1280, True)])
def test_gated_norm(dtype, group_size, gate_first):
    size = 6 * group_size
    x, gates = noise(13, size, dtype=dtype), noise(13, size + 16, dtype=dtype)[:, 16:]
    norm = GatedNorm(noise(size, dtype=dtype), group_size, 1e-6, gate_first)
    exact = gated_norm_reference(x.float(), gates, norm)
    assert_rounded(gated_norm(x, gates, norm), exact)
