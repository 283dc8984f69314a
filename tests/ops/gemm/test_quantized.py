"""The kernels for quantized weights, for FP8 and for experts."""

from dataclasses import replace

import pytest
import torch

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.models.quantization import find_quantization
from rayllm.engine.ops.common.extension import has_hopper_kernels
from rayllm.engine.ops.elementwise import fp8
from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.elementwise.norm import Norm, normalize
from rayllm.engine.ops.gemm.fp8_linear import fp8_linear, fp8_linear_reference
from rayllm.engine.ops.gemm.quantized import QuantFormat, QuantizedMatrix, dequantize, dequantize_reference
from rayllm.engine.ops.moe.experts import Experts, mix_experts, mix_experts_reference
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.inventory import Inventory
from rayllm.engine.weights.source import Tensors
from tests.models.quantizers import WEIGHTS_ONLY
from tests.ops.compare import assert_quantized, assert_rounded, noise

pytestmark = pytest.mark.gpu
TOKENS = (1, 5, 8, 9, 33, 65, 100, 161, 300)
FORMATS = [name for name in WEIGHTS_ONLY if name.startswith(("gptq", "fp8-weights", "squeezellm-4", "aqlm"))]


def load_weight(name, shape, dtype, folder):
    (config, write), source = WEIGHTS_ONLY[name], Tensors()
    stored, matrix = write(*shape)
    source.tensors = {f"m.{key}": tensor for key, tensor in stored.items()}
    config = {"quantization_config": {"quant_method": "squeezellm", **config}}
    quantization = find_quantization(Checkpoint("", folder, config, {}, 0, 0, ()), EngineConfig())
    unread = quantization.read(Inventory(source, ""), "m", shape)
    with Copier(source, torch.device("cuda", 0), dtype) as copier:
        return unread.concatenate([unread], copier), matrix.cuda()


@pytest.mark.parametrize("shape", [(96, 128), (4448, 1408), (608, 1280), (4448, 2560)], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_a_row_is_right_and_the_same_in_any_batch(tmp_path, name, shape, dtype):
    weight, matrix = load_weight(name, shape, dtype, tmp_path)
    assert dequantize(weight.packed, dtype).equal(dequantize_reference(weight.packed).to(dtype))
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


@pytest.mark.parametrize(("count", "top_k", "renormalized"), [(4, 2, True), (60, 4, False), (128, 8, True)])
def test_experts_are_right_and_the_same_in_any_batch(dtype, count, top_k, renormalized):
    up, down = (noise(count * 2 * 72, 328, dtype=dtype, scale=0.05), noise(count * 328, 72, dtype=dtype, scale=0.1))

    def experts(kind):
        matrices = (
            QuantizedMatrix(QuantFormat.PLAIN, 328, up.to(kind)),
            QuantizedMatrix(QuantFormat.PLAIN, 72, down.to(kind)),
        )
        return Experts(*matrices, Activation.SILU, top_k, renormalized)

    x, logits = noise(max(TOKENS), 328, dtype=dtype), noise(max(TOKENS), count + 4, dtype=dtype)[:, :count]
    whole = mix_experts(x, logits, experts(dtype))
    assert_rounded(whole, mix_experts_reference(x.float(), logits, experts(torch.float32)), roundings=10)
    for tokens in TOKENS:
        assert mix_experts(x[-tokens:], logits[-tokens:], experts(dtype)).equal(whole[-tokens:]), tokens
    logits[0] = torch.nan
    assert mix_experts(x, logits, experts(dtype))[1:].equal(whole[1:])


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


@pytest.mark.parametrize("outputs", [2416, 28672], ids=["one tile a block", "several"])
def test_the_fp8_product_is_right_and_the_same_in_any_batch(dtype, outputs):
    if not has_hopper_kernels():
        pytest.skip("other GPUs keep only the weights in FP8")
    x, bias = fp8.quantize(noise(max(TOKENS), 640, dtype=dtype), fp8.DYNAMIC), noise(outputs, dtype=dtype)
    weight = fp8.to_fp8(noise(outputs, 640, scale=50)), noise(outputs).abs() / 1000
    whole = fp8_linear(x, *weight, bias, dtype)
    # FP8 tensor cores keep about 14 bits of each sum.
    torch.testing.assert_close(whole.float(), fp8_linear_reference(x, *weight, bias), rtol=0.01, atol=0.03)
    for tokens in TOKENS:
        assert fp8_linear(x[-tokens:], *weight, bias, dtype).equal(whole[-tokens:]), tokens
