"""A real model on the kernels, beside transformers in float32."""

import pytest

from rayllm import LLM, SamplingParams
from tests.references import logprobs_of, model_of
from tests.servers import SMOLLM2

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
QUESTIONS = "What is the capital of France?", "Write a Python function that adds two numbers.", "Explain gravity."


# Logits here are about 20, where neighbouring numbers are that far apart.
@pytest.mark.parametrize(("dtype", "spacing"), [("auto", 2**-3), ("half", 2**-6)])
def test_each_greedy_token_is_that_of_transformers_or_ties_with_it(dtype, spacing):
    with LLM(SMOLLM2, dtype=dtype, num_gpu_blocks_override=1024) as llm:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=48))
    assert "Paris" in outputs[0].outputs[0].text
    for output in outputs:
        prompt, reply = output.prompt_token_ids, output.outputs[0].token_ids
        exact = logprobs_of(model_of(SMOLLM2), [*prompt, *reply])[len(prompt) - 1 : -1]
        behind = exact.amax(1) - exact[range(len(reply)), reply]
        print(f"{int((behind == 0).sum())} of {len(reply)} tokens are the same: {output.outputs[0].text!r}")
        assert behind.max() <= 2 * spacing
