"""On a GPU, a request's logits are the same bit for bit, whatever else goes on."""

import random

import pytest
import torch

from rayllm import LLM, SamplingParams
from tests.checkpoints import VOCAB_SIZE, make_checkpoint

pytestmark = pytest.mark.gpu
CONTEXT = 8448
LENGTHS = (1, 15, 128, 500, 1030, 3000, 8300)
REPLY = 40
ROOMY = {"num_gpu_blocks_override": 4096}
TIGHT = {"num_gpu_blocks_override": CONTEXT // 16}


@pytest.fixture(scope="module", params=[128, 96], ids="heads of {}".format)
def model(request, tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "head_dim": request.param}
    return make_checkpoint(tmp_path_factory.mktemp("llama"), max_position_embeddings=CONTEXT, **sizes)


def prompt_of(length):
    return random.Random(length).choices(range(VOCAB_SIZE), k=length)


def logits_of(llm, lengths, crowd=()):
    """By prompt and by the tokens before the position. The crowd runs first, and for longer."""
    seen = {}

    def record(prompt, generated, logits):
        seen[len(prompt), *generated] = logits.cpu()
        return logits

    own = SamplingParams(max_tokens=REPLY, ignore_eos=True, seed=1, logits_processors=[record])
    params = [SamplingParams(max_tokens=140, ignore_eos=True)] * len(crowd) + [own] * len(lengths)
    llm.generate([prompt_of(length) for length in (*crowd, *lengths)], params, use_tqdm=False)
    return seen


@pytest.fixture(scope="module")
def alone(model):
    with LLM(model, enforce_eager=True, max_num_batched_tokens=CONTEXT, **ROOMY) as llm:
        return {key: logits for length in LENGTHS for key, logits in logits_of(llm, [length]).items()}


def assert_same(seen, alone):
    assert len(alone) == len(LENGTHS) * REPLY
    differing = [(key[0], len(key) - 1) for key in alone if key not in seen or not torch.equal(seen[key], alone[key])]
    assert not differing


@pytest.mark.parametrize("budget", [37, 300, 8192])
def test_in_a_batch_in_chunks_in_graphs_and_from_the_cache(model, alone, budget):
    with LLM(model, max_num_batched_tokens=budget, **ROOMY) as llm:
        assert_same(logits_of(llm, LENGTHS, crowd=range(20, 20 + min(budget // 2, 600), 3)), alone)
        assert_same(logits_of(llm, LENGTHS), alone)
        assert llm.stats().cached_tokens > 12000


@pytest.mark.parametrize("swap_space", [0, 0.5])
def test_after_preemption_and_swap(model, alone, swap_space):
    with LLM(model, swap_space=swap_space, **TIGHT) as llm:
        assert_same(logits_of(llm, LENGTHS, crowd=range(2, 100)), alone)
        assert llm.stats().preemptions > 0
        cached = llm.stats().cached_tokens
        assert_same(logits_of(llm, LENGTHS), alone)
        assert (llm.stats().cached_tokens - cached > 12000) == bool(swap_space)


@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_with_drafts(model, alone, drafter):
    speculation = {"speculative_model": model if drafter == "itself" else drafter, "num_speculative_tokens": 5}
    with LLM(model, **speculation, **ROOMY) as llm:
        assert_same(logits_of(llm, LENGTHS), alone)
        assert llm.stats().draft_tokens > 0
        assert drafter == "ngram" or llm.stats().draft_acceptance_rate == 1
