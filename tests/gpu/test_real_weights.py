"""A real model on the kernels, beside transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rayllm import LLM, SamplingParams
from tests.references import generate, logprobs_of, model_of
from tests.servers import SMOLLM2

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
QUESTIONS = "What is the capital of France?", "Write a Python function that adds two numbers.", "Explain gravity."


def replies(dtype):
    with LLM(SMOLLM2, dtype=dtype, num_gpu_blocks_override=1024) as llm:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=48, logprobs=5), use_tqdm=False)
    assert "Paris" in outputs[0].outputs[0].text
    return [(list(output.prompt_token_ids), output.outputs[0]) for output in outputs]


def test_in_float16_the_greedy_replies_are_those_of_float32():
    for prompt, reply in replies("half"):
        assert [list(reply.token_ids)] == generate(SMOLLM2, prompt, 48)


@torch.inference_mode()
def test_in_bfloat16_the_error_is_at_most_twice_that_of_transformers():
    """Its rounding is enough to tip a close choice, in transformers too."""
    rounded, errors = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16).cuda(), []
    for prompt, reply in replies("bfloat16"):
        tokens = [*prompt, *reply.token_ids]
        exact = logprobs_of(model_of(SMOLLM2), tokens)
        theirs = rounded(torch.tensor([tokens]).cuda()).logits[0].float().log_softmax(-1).cpu()
        for position, found in enumerate(reply.logprobs, len(prompt) - 1):
            errors += [
                (entry.logprob - exact[position, token], theirs[position, token] - exact[position, token])
                for token, entry in found.items()
            ]
    our_error, their_error = torch.tensor(errors).square().mean(0).sqrt()
    print(f"root mean square error: ours {our_error:.4g}, transformers' {their_error:.4g}")
    assert our_error <= 2 * their_error
