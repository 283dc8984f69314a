"""With windows, recurrent states or latents in the cache, every way through the engine gives transformers' logprobs."""

import random

import pytest

from rayllm import LLM, LoRARequest, SamplingParams
from tests.checkpoints import VOCAB_SIZE, make_checkpoint
from tests.models.cases import FACTORS, HYBRIDS, LLAMA, SHORT, rope
from tests.references import logprobs_of, make_adapter, model_of

SETTINGS = {"device": "cpu", "max_model_len": 128, "num_gpu_blocks_override": 128, "max_num_batched_tokens": 37}
STEM = random.Random(0).choices(range(VOCAB_SIZE), k=50)


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), request.param.split("-")[0], **HYBRIDS[request.param])


def check(llm, reference, prompts, adapter=None, **settings):
    params = SamplingParams(**{"max_tokens": 20, "logprobs": 0, "ignore_eos": True, "seed": 1} | settings)
    outputs = llm.generate(prompts, params, lora_request=adapter, use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        for reply in output.outputs:
            tokens = reply.token_ids
            expected = logprobs_of(reference, prompt + tokens)[len(prompt) - 1 :][range(len(tokens)), tokens]
            actual = [found[token].logprob for found, token in zip(reply.logprobs, tokens, strict=True)]
            assert actual == pytest.approx(expected.tolist(), abs=1e-3)
    return outputs


def test_later_turns_and_choices_come_from_the_cache(model):
    llm = LLM(model, **SETTINGS)
    (first,) = check(llm, model_of(model), [STEM], n=2)
    continued, rewritten = STEM + first.outputs[0].token_ids + [5] * 9, STEM[:-3] + [7] * 20
    outputs = check(llm, model_of(model), [continued, rewritten])
    assert [output.num_cached_tokens for output in outputs] == [64, 32]


def test_preemption_to_host_memory(model):
    llm = LLM(model, **SETTINGS | {"max_model_len": 64, "num_gpu_blocks_override": 5}, swap_space=0.01)
    check(llm, model_of(model), [STEM[:30], STEM[20:48], STEM[40:]], max_tokens=25)
    assert llm.stats().preemptions


def test_drafts_that_are_accepted_and_drafts_that_are_not(model):
    llm = LLM(model, **SETTINGS, speculative_model=model)
    check(llm, model_of(model), [STEM])
    assert llm.stats().draft_acceptance_rate == 1
    allowed = list(range(130))  # which the drafter does not heed
    check(llm, model_of(model), [STEM[2:9], STEM[:28]], allowed_token_ids=allowed)
    assert llm.stats().draft_acceptance_rate < 1


def test_an_adapter_on_every_mixer(model, tmp_path):
    targets = r".*\.(self_attn\.\w+_proj\w*|linear_attn\.\w+_proj\w*|mixer\.([qkvo]|in)_proj)"
    reference = make_adapter(tmp_path, model, target_modules=targets)
    check(LLM(model, **SETTINGS, enable_lora=True), reference, [STEM], LoRARequest("a", 1, tmp_path))


def test_a_reply_that_outgrows_the_short_rope_goes_on_with_the_long_one(tmp_path):
    settings = rope("longrope", factor=2.0, partial_rotary_factor=0.75, **FACTORS, **SHORT)
    model = make_checkpoint(tmp_path, "phi3", **LLAMA, **settings, **SHORT, max_position_embeddings=64)
    params = SamplingParams(max_tokens=12, logprobs=0, ignore_eos=True)
    reply = LLM(model, device="cpu").generate(STEM[:26], params)[0].outputs[0]
    for count, (found, token) in enumerate(zip(reply.logprobs, reply.token_ids, strict=True)):
        expected = logprobs_of(model_of(model), STEM[:26] + reply.token_ids[:count])[-1, token]
        assert found[token].logprob == pytest.approx(float(expected), abs=1e-3)
