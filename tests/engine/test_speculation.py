"""Drafts change no token."""

import random

import pytest

from rayllm import LLM, SamplingParams, SetupError
from tests.checkpoints import make_checkpoint
from tests.servers import GPT2

TEXT = "The cat sat on the mat. The dog sat on the mat. The cat sat on the log, and the dog sat on the cat. " * 2
DRAFTERS = ["ngram", "distilbert/distilgpt2", GPT2]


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


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_gpt2_with_a_starved_cache(gpt2, drafter):
    llm = LLM(GPT2, device="cpu", speculative_model=drafter, max_model_len=64, block_size=4, num_gpu_blocks_override=16)
    assert_same(run(llm, 4, 24), run(gpt2, 4, 24))
    assert llm.stats().accepted_tokens and llm.stats().preemptions


@pytest.mark.slow
@pytest.mark.parametrize(("drafts", "count"), list(enumerate([32, 16, 9, 6, 4, 3, 2, 1], 1)))
def test_gpt2_for_one_to_eight_drafts_and_batches_of_one_to_32(gpt2, drafts, count):
    expected = run(gpt2, count)
    for drafter in DRAFTERS:
        llm = LLM(GPT2, device="cpu", speculative_model=drafter, num_speculative_tokens=drafts)
        assert_same(run(llm, count), expected)
        assert llm.stats().draft_tokens


def test_drafts_at_the_end_of_the_context():
    llm = LLM(GPT2, device="cpu", speculative_model="ngram", num_speculative_tokens=5)
    assert llm.generate([[11] * 1020], SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].token_ids == [11] * 4
    assert llm.stats().accepted_tokens == 2


def test_a_model_that_drafts_for_itself_after_cache_hits_and_preemptions(tiny):
    llm = LLM(tiny, device="cpu", speculative_model=tiny, num_gpu_blocks_override=16, max_num_batched_tokens=24)
    llm.generate([TEXT[: 40 + n] for n in range(6)], SamplingParams(max_tokens=120, ignore_eos=True))
    stats = llm.stats()
    assert stats.cached_tokens and stats.preemptions and stats.draft_tokens > 300
    assert stats.draft_acceptance_rate >= 0.99


def test_drafts_that_miss_become_rare_and_long_sequences_get_none(tiny, tmp_path):
    def drafted(prompt, **settings):
        llm = LLM(tiny, device="cpu", speculative_model=make_checkpoint(tmp_path, seed=9), **settings)
        llm.generate(prompt, SamplingParams(temperature=0, max_tokens=200, ignore_eos=True))
        return llm.stats().draft_tokens

    assert 0 < drafted("a") < 200 / 4  # of 800, if it never backed off
    assert drafted("a" * 20, speculative_max_model_len=20) == 0


def test_a_draft_model_with_another_vocabulary_is_refused(tiny):
    with pytest.raises(SetupError, match=r"pythia-14m has another vocabulary"):
        LLM(tiny, speculative_model="EleutherAI/pythia-14m")
