"""The kernels for quantized weights and for FP8."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from rayllm.engine.ops.common.extension import has_hopper_kernels
from rayllm.engine.ops.elementwise import fp8
from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.elementwise.norm import Norm, normalize
from rayllm.engine.ops.gemm import linear, quantized
from rayllm.engine.ops.gemm.dequantize import dequantize, dequantize_reference
from rayllm.engine.ops.gemm.fp8_linear import fp8_linear, fp8_linear_reference
from tests.models.quantizers import WEIGHTS_ONLY
from tests.ops.compare import assert_quantized, assert_rounded, noise
from tests.ops.gemm.weights import fp8_matrix, load_weight

pytestmark = pytest.mark.gpu
TOKENS = (1, 5, 8, 9, 33, 65, 100, 161, 300, 700)
FORMATS = [
    name for name in WEIGHTS_ONLY if name.startswith(("gptq", "fp8-weights", "squeezellm-4", "aqlm", "mx", "nv"))
]


@pytest.mark.parametrize("shape", [(96, 128), (4448, 1408), (608, 1280), (4448, 2560)], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_a_row_is_right_and_the_same_in_any_batch(tmp_path, name, shape, dtype):
    weight, matrix = load_weight(name, shape, dtype, tmp_path)
    assert dequantize(weight.matrix, dtype).equal(dequantize_reference(weight.matrix, dtype).to(dtype))
    x, bias = noise(max(TOKENS), shape[1], dtype=dtype), noise(shape[0], dtype=dtype)
    whole = weight.multiply(x, bias)
    assert_rounded(whole, x.double() @ matrix.double().T + bias, roundings=4)
    gated = activate(whole, Activation.SILU, gated=True)
    for tokens in TOKENS:
        assert weight.multiply(x[-tokens:], bias).equal(whole[-tokens:]), tokens
        assert weight.multiply(x[-tokens:], bias, Activation.SILU).equal(gated[-tokens:]), tokens


def test_inputs_that_end_within_a_block(tmp_path, dtype):
    weight, matrix = load_weight("gptq-v2-4", (72, 672), dtype, tmp_path)
    for tokens in TOKENS:
        x = noise(tokens, 672, dtype=dtype)
        assert_rounded(weight.multiply(x, None), x.double() @ matrix.double().T, roundings=4)


@pytest.mark.parametrize("name", ["gptq-4", "mxfp4", "mxfp8"])
def test_no_tile_changes_a_bit(tmp_path, dtype, monkeypatch, name):
    weight, x = load_weight(name, (608, 1280), dtype, tmp_path)[0], noise(300, 1280, dtype=dtype)
    expected = torch.cat([weight.multiply(rows, None) for rows in x.split(32)])
    for block_m, widths in quantized.WGMMA_BLOCK_N.items():
        for block_n in widths:
            monkeypatch.setattr(quantized, "choose_wgmma_tile", lambda *_, tile=(block_m, block_n): tile)
            assert weight.multiply(x, None).equal(expected), (block_m, block_n)


def test_without_hoppers_kernels_a_large_step_dequantizes_once_and_keeps_its_bits(tmp_path, dtype, monkeypatch):
    for module in linear, quantized:
        monkeypatch.setattr(module, "has_hopper_gemm", lambda outputs, inputs: False)
    monkeypatch.setattr(quantized, "gemms_agree", quantized.gemms_agree.__wrapped__)
    monkeypatch.setattr(quantized, "dequantize", spy := Mock(wraps=dequantize))
    weight, _ = load_weight("gptq-4", (4096, 1024), dtype, tmp_path)
    x = noise(2100, 1024, dtype=dtype)
    assert weight.multiply(x, None)[:200].equal(weight.multiply(x[:200], None))
    assert spy.call_count == 1


@pytest.mark.parametrize("scale", [fp8.DYNAMIC, 0.004])
@pytest.mark.parametrize(("tokens", "size"), [(7, 4104), (300, 4104), (3, 40008)])
def test_quantizing_alone_and_in_the_activation(dtype, tokens, size, scale):
    x = noise(tokens, 2 * size, dtype=dtype)
    assert_quantized(fp8.quantize(x[:, :size], scale), x[:, :size], scale)
    for gated in False, True:
        assert_quantized(activate(x, Activation.SILU, gated, scale), activate(x, Activation.SILU, gated), scale)


@pytest.mark.parametrize("scale", [fp8.DYNAMIC, 0.004])
def test_quantizing_in_the_norm(dtype, scale):
    x, norm = noise(7, 4104, dtype=dtype), Norm(noise(4104, dtype=dtype), None, 1e-5, False)
    assert_quantized(normalize(x, replace(norm, fp8_scale=scale)), normalize(x, norm), scale)


@pytest.mark.parametrize("has_blocks", [False, True], ids=["by rows", "by blocks"])
@pytest.mark.parametrize(("outputs", "inputs"), [(2400, 640), (28672, 640), (6112, 256)])
def test_the_fp8_gemm_is_right_and_the_same_in_any_batch(dtype, outputs, inputs, has_blocks):
    if not has_hopper_kernels():
        pytest.skip("other GPUs keep only the weights in FP8")
    x, bias = fp8.quantize(noise(max(TOKENS), inputs, dtype=dtype), fp8.DYNAMIC), noise(outputs, dtype=dtype)
    matrix = fp8_matrix(outputs, inputs, inputs // 128 if has_blocks else 1)
    whole = fp8_linear(x, matrix, bias, dtype)
    # FP8 tensor cores keep about 14 bits of each sum.
    torch.testing.assert_close(whole.float(), fp8_linear_reference(x, matrix, bias), rtol=0.01, atol=0.03)
    for tokens in (*TOKENS, 20, 32):
        assert fp8_linear(x[-tokens:], matrix, bias, dtype).equal(whole[-tokens:]), tokens


@pytest.mark.parametrize("blocks", [127, 128, 129, 261])
def test_few_tokens_keep_their_bits_over_many_blocks(blocks):
    """The lanes of a narrow tile's warp hold the ratios of 128 blocks at a time."""
    if not has_hopper_kernels():
        pytest.skip("other GPUs keep only the weights in FP8")
    x = fp8.quantize(noise(40, 128 * blocks, dtype=torch.bfloat16), fp8.DYNAMIC)
    matrix = fp8_matrix(96, 128 * blocks, blocks)
    assert fp8_linear(x[:3], matrix, None, torch.bfloat16).equal(fp8_linear(x, matrix, None, torch.bfloat16)[:3])
