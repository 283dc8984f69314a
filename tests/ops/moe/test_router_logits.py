import pytest
import torch

from rayllm.engine.ops.moe.route import Routing, route_reference
from rayllm.engine.ops.moe.router_logits import router_logits
from tests.ops.compare import noise


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "inputs"), [(8, 72), (40, 2880), (136, 2048), (264, 7168)])
def test_a_token_is_right_and_the_same_in_any_batch(dtype, experts, inputs):
    x = noise(4500, inputs + 8, dtype=dtype)[:, :inputs]
    weight, bias = noise(experts, inputs, dtype=dtype, scale=inputs**-0.5), noise(experts, dtype=dtype)
    whole = router_logits(x, weight, bias)
    assert (whole - (x.double() @ weight.double().T + bias)).abs().max() < 1e-4
    for tokens in 1, 7, 9, 65, 300, 1100:
        assert router_logits(x[-tokens:], weight, bias).equal(whole[-tokens:]), tokens


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_experts_that_would_tie_in_bf16_are_told_apart(device):
    weight = torch.zeros(8, 8, dtype=torch.bfloat16, device=device)
    weight[:2, 0], weight[1, 1] = 1, 2**-10
    logits = router_logits(weight.new_ones(1, 8), weight, None)
    assert route_reference(logits, Routing(8, 1))[0].item() == 1
