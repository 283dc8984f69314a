from dataclasses import replace

import pytest
import torch

from rayllm.engine.ops.common.extension import has_hopper_kernels
from rayllm.engine.ops.elementwise.activation import Activation
from rayllm.engine.ops.gemm.dequantize import QuantFormat, QuantizedMatrix, dequantize_reference
from rayllm.engine.ops.moe.fused_moe import Experts, fused_moe, fused_moe_reference
from rayllm.engine.ops.moe.grouped_gemm import ExpertWeights
from rayllm.engine.ops.moe.route import Routing
from tests.ops.compare import assert_rounded, noise
from tests.ops.gemm.weights import chunk_major, fp8_matrix, load_weight

pytestmark = pytest.mark.gpu
TOKENS = (1, 2, 5, 9, 33, 65, 161, 300, 700, 2500)
ROUTINGS = {
    "Mixtral": lambda: Routing(4, 2, renormalized=True),
    "Qwen1.5": lambda: Routing(60, 4, shared=2, gated_shared=True),
    "Qwen3-Next": lambda: Routing(512, 10, renormalized=True, shared=1, gated_shared=True),
    "DeepSeek-V2": lambda: Routing(160, 6, scale=2.0, groups=8, top_groups=3, shared=2),
    "DeepSeek-V3": lambda: Routing(256, 8, True, True, 2.5, 8, 4, noise(256, scale=0.1), shared=1),
    "Gemma 4": lambda: Routing(128, 8, renormalized=True, expert_scales=noise(128)),
    "Llama 4": lambda: Routing(16, 1, sigmoid=True, shared=1, weighs_inputs=True),
}


def plain(count, outputs, inputs, dtype):
    weight = noise(count * outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    return ExpertWeights(QuantizedMatrix(QuantFormat.PLAIN, inputs, weight), None, count)


def check(experts, dtype):
    def exact(weights):
        inputs = weights.matrix.inputs
        matrix = QuantizedMatrix(
            QuantFormat.PLAIN, inputs, dequantize_reference(weights.matrix, dtype)[:, :inputs].float()
        )
        return replace(weights, matrix=matrix, bias=None if weights.bias is None else weights.bias.float())

    x = noise(max(TOKENS), experts.up.matrix.inputs, dtype=dtype)
    logits = noise(len(x), experts.routing.experts + 12)[:, :-4]
    logits[:, 1] += 2  # an expert that is in demand
    whole = fused_moe(x, logits, experts)
    expected = fused_moe_reference(x.float(), logits, replace(experts, up=exact(experts.up), down=exact(experts.down)))
    assert_rounded(whole, expected, roundings=10)
    for tokens in TOKENS:
        assert fused_moe(x[-tokens:], logits[-tokens:], experts).equal(whole[-tokens:]), tokens
    logits[0] = torch.nan
    assert fused_moe(x, logits, experts)[1:].equal(whole[1:])


@pytest.mark.parametrize(("size", "inner"), [(320, 192), (328, 72)], ids=["in whole tiles", "of any shape"])
@pytest.mark.parametrize("name", ROUTINGS)
def test_a_token_is_right_and_the_same_in_any_batch(dtype, name, size, inner):
    routing = ROUTINGS[name]()
    count = routing.experts + routing.shared
    check(
        Experts(routing, plain(count, 2 * inner, size, dtype), plain(count, size, inner, dtype), Activation.SILU), dtype
    )


@pytest.mark.parametrize("name", ["Mixtral", "DeepSeek-V3"])
def test_chunk_major_experts_give_the_same_bits(dtype, name):
    routing = ROUTINGS[name]()
    count = routing.experts + routing.shared
    weights = plain(count, 2 * 192, 320, dtype), plain(count, 320, 192, dtype)
    laid_out = [replace(w, matrix=replace(w.matrix, qweight=chunk_major(w.matrix.qweight))) for w in weights]
    for tokens in TOKENS:
        x, logits = noise(tokens, 320, dtype=dtype), noise(tokens, routing.experts + 4)
        expected = fused_moe(x, logits, Experts(routing, *weights, Activation.SILU))
        assert fused_moe(x, logits, Experts(routing, *laid_out, Activation.SILU)).equal(expected), tokens


@pytest.mark.parametrize(("activation", "gated"), [(Activation.RELU2, False), (Activation.GELU, True)])
def test_activations_that_no_gemm_applies(dtype, activation, gated):
    up, down = plain(8, 192 << gated, 320, dtype), plain(8, 320, 192, dtype)
    check(Experts(Routing(8, 2), up, down, activation, gated), dtype)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("gptq-4", 384),
        ("gptq-2", 384),
        ("awq", 384),
        ("fp8-weights-blocks", 384),
        ("mxfp8", 320),
        ("mxfp8", 384),
        ("mxfp4", 320),
        ("nvfp4", 384),
        (None, 320),
    ],
)
def test_quantized_experts_with_biases(tmp_path, dtype, name, size):
    def weights(outputs):
        matrix = load_weight(name, (32 * outputs, size), dtype, tmp_path)[0].matrix if name else None
        return ExpertWeights(matrix or plain(32, outputs, size, dtype).matrix, noise(32 * outputs, dtype=dtype), 32)

    check(Experts(Routing(32, 4, renormalized=True), weights(2 * size), weights(size), Activation.SWIGLU_OAI), dtype)


@pytest.mark.parametrize("blocks", [1, 3], ids=["by rows", "by blocks"])
@pytest.mark.parametrize("name", ["Qwen1.5", "Llama 4"])
def test_experts_that_multiply_in_fp8(dtype, name, blocks):
    if not has_hopper_kernels():
        pytest.skip("other GPUs keep only the weights in FP8")
    routing = ROUTINGS[name]()
    count = routing.experts + routing.shared
    up, down = (
        ExpertWeights(fp8_matrix(count * rows, 384, blocks), noise(count * rows, dtype=dtype), count)
        for rows in (768, 384)
    )
    experts = Experts(routing, up, down, Activation.SILU)
    x, logits = noise(max(TOKENS), 384, dtype=dtype), noise(max(TOKENS), routing.experts + 4)
    whole, expected = fused_moe(x, logits, experts), fused_moe_reference(x, logits, experts).float()
    # A few roundings of the inner activations tip, each by up to an eighth of one number.
    assert ((whole - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03
    for tokens in TOKENS:
        assert fused_moe(x[-tokens:], logits[-tokens:], experts).equal(whole[-tokens:]), tokens
