"""Adapters on the kernels. The references, which this holds them to, are held to PEFT on a CPU."""

import pytest

from benchmarks.shapes import TINY, write_adapter, write_model
from rayllm import LLM, LoRARequest, SamplingParams

pytestmark = pytest.mark.gpu
PARAMS = SamplingParams(max_tokens=20, prompt_logprobs=0, logprobs=3, allowed_token_ids=[7])


def test_they_match_the_references_and_are_the_same_in_any_batch(tmp_path):
    model = write_model(tmp_path, TINY)
    requests = [None, *(LoRARequest("a", 1, write_adapter(tmp_path / str(n), TINY, n, 0.1)) for n in (4, 16, 24))]
    settings = {
        "load_format": "dummy",
        "enable_lora": True,
        "max_loras": 2,
        "max_lora_rank": 24,
        "num_gpu_blocks_override": 200,
    }

    def run(llm, chosen):
        outputs = llm.generate([list(range(50))] * len(chosen), PARAMS, lora_request=chosen)
        positions = [output.prompt_logprobs[1:] + output.outputs[0].logprobs for output in outputs]
        return [[next(iter(position.values())).logprob for position in own] for own in positions]

    with LLM(model, dtype="half", **settings) as llm:
        together = run(llm, requests)
        assert together == [run(llm, [request])[0] for request in requests]
    expected = run(LLM(model, device="cpu", **settings), requests)
    assert expected[1] != pytest.approx(expected[0], abs=0.05)
    for actual, exact in zip(together, expected, strict=True):
        assert actual == pytest.approx(exact, abs=0.01)
