"""Drafts change no token."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rayllm import LLM, SamplingParams, SetupError
from tests.checkpoints import make_checkpoint
from tests.servers import GPT2

TEXT = "The cat sat on the mat. The dog sat on the mat. The cat sat on the log, and the dog sat on the cat. " * 2
SMALL = {"device": "cpu", "num_gpu_blocks_override": 200}


@pytest.fixture(scope="module")
def drafters(tiny, tmp_path_factory):
    """From the prompt, from a model that is often right, and from one that always is."""
    near = shutil.copytree(tiny, tmp_path_factory.mktemp("near"), dirs_exist_ok=True)
    noise = torch.Generator().manual_seed(0)
    weights = load_file(tiny / "model.safetensors")
    blurred = {name: one + 0.01 * torch.randn(one.shape, generator=noise) for name, one in weights.items()}
    save_file(blurred, near / "model.safetensors")
    return ["ngram", near, tiny]


def run(llm, count, longest=12):
    """Mixed lengths; greedy, seeded, penalized and under a grammar."""
    rng = random.Random(count)
    kinds = [
        {"temperature": 0},
        {"temperature": 0.7},
        {"temperature": 0, "repetition_penalty": 1.1},
        {"guided_regex": "[a-z ]{5,40}"},
    ]
    params = [
        SamplingParams(seed=n, max_tokens=rng.randint(longest // 2, longest), logprobs=1, **kinds[n % 4])
        for n in range(count)
    ]
    return [
        output.outputs[0]
        for output in llm.generate([TEXT[4 * n :][: rng.randint(20, 70)] for n in range(count)], params)
    ]


def assert_same(actual, expected):
    for one, two in zip(actual, expected, strict=True):
        assert (one.token_ids, one.finish_reason) == (two.token_ids, two.finish_reason)
        for token, own, plain in zip(one.token_ids, one.logprobs, two.logprobs, strict=True):
            assert own[token].logprob == pytest.approx(plain[token].logprob, abs=1e-3)


def test_real_weights():
    llm, params = (
        LLM(GPT2, speculative_model="distilbert/distilgpt2", **SMALL),
        SamplingParams(temperature=0, max_tokens=6),
    )
    assert llm.generate("one, two, three, four,", params)[0].outputs[0].text == " five, six, seven,"
    assert llm.stats().accepted_tokens


def test_a_starved_cache(tiny, cpu_llm, drafters):
    expected = run(cpu_llm, 4, 60)
    for drafter in drafters:
        starved = {"max_model_len": 132, "block_size": 4, "num_gpu_blocks_override": 34}
        llm = LLM(tiny, device="cpu", speculative_model=drafter, **starved)
        assert_same(run(llm, 4, 60), expected)
        assert llm.stats().accepted_tokens and llm.stats().preemptions


@pytest.mark.parametrize(("drafts", "count"), [(1, 32), (3, 9), (5, 4), (8, 1)])
def test_one_to_eight_drafts_and_batches_of_one_to_32(tiny, cpu_llm, drafters, drafts, count):
    expected = run(cpu_llm, count)
    for drafter in drafters:
        llm = LLM(tiny, speculative_model=drafter, num_speculative_tokens=drafts, **SMALL)
        assert_same(run(llm, count), expected)
        assert llm.stats().draft_tokens


def test_drafts_at_the_end_of_the_context(tiny):
    llm = LLM(tiny, speculative_model="ngram", num_speculative_tokens=5, **SMALL)
    assert llm.generate([[11] * 252], SamplingParams(logit_bias={11: 100}))[0].outputs[0].token_ids == [11] * 4
    assert llm.stats().accepted_tokens == 2


def test_a_model_that_drafts_for_itself_after_cache_hits_and_preemptions(tiny):
    llm = LLM(
        tiny,
        device="cpu",
        speculative_model=tiny,
        max_model_len=128,
        num_gpu_blocks_override=9,
        max_num_batched_tokens=24,
    )
    llm.generate([TEXT[: 40 + n] for n in range(4)], SamplingParams(max_tokens=60, ignore_eos=True))
    stats = llm.stats()
    assert stats.cached_tokens and stats.preemptions and stats.draft_tokens > 100
    assert stats.draft_acceptance_rate >= 0.99


def test_drafts_that_miss_become_rare_and_long_sequences_get_none(tiny, tmp_path):
    def drafted(prompt, tokens, **settings):
        llm = LLM(tiny, speculative_model=stranger, **SMALL, **settings)
        llm.generate(prompt, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
        return llm.stats().draft_tokens

    stranger = make_checkpoint(tmp_path, seed=9)
    assert 0 < drafted("a", 200) < 200 / 4  # of 800, if it never backed off
    assert drafted("a" * 20, 10, speculative_max_model_len=20) == 0


def test_a_draft_model_with_another_vocabulary_is_refused(tiny):
    with pytest.raises(SetupError, match=r"pythia-14m has another vocabulary"):
        LLM(tiny, speculative_model="EleutherAI/pythia-14m")
