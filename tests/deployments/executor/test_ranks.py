"""Several ranks, as Ray actors, give the tokens of one."""

import sys

import pytest

from rayllm import LLM, LoRARequest, SamplingParams, SetupError
from rayllm.engine.worker.collectives import load_nccl
from tests.references import make_adapter
from tests.servers import GPT2, SMOLLM2

PROMPTS = ["The capital of France is", "one, two, three, four, one, two, three,", "Once upon a time, " * 6]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=12, prompt_logprobs=1),
    SamplingParams(temperature=0.8, seed=1, max_tokens=12, repetition_penalty=1.1),
    SamplingParams(seed=2, n=2, max_tokens=12, guided_regex="[a-z ]{8,30}"),
]


def tokens(model, lora_request=None, **settings):
    with LLM(model, device="cpu", max_num_batched_tokens=24, max_num_seqs=3, **settings) as llm:
        outputs = llm.generate(PROMPTS * 2, PARAMS * 2, lora_request=lora_request)
        assert not settings.get("speculative_model") or llm.stats().accepted_tokens
    ranks = [[entry.rank for entry in position.values()] for position in outputs[0].prompt_logprobs[1:]]
    return [[choice.token_ids for choice in output.outputs] for output in outputs], ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks", "stages", "drafter"),
    [(GPT2, 2, 1, "distilbert/distilgpt2"), (GPT2, 1, 2, None), (GPT2, 2, 2, None), (SMOLLM2, 3, 1, None)],
)
def test_real_models(site, model, ranks, stages, drafter):
    layout = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages, "max_parallel_loading_workers": 1}
    assert tokens(model, speculative_model=drafter, **layout) == tokens(model)


@pytest.mark.slow
def test_ranks_stages_adapters_drafts_and_swap_together(site, tiny, tmp_path):
    make_adapter(tmp_path, tiny, target_modules=["q_proj", "v_proj", "o_proj", "down_proj", "embed_tokens", "lm_head"])
    requests = [LoRARequest("a", 1, tmp_path), None] * 3
    starved = {"max_model_len": 128, "num_gpu_blocks_override": 9, "swap_space": 0.01, "speculative_model": tiny}
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    assert tokens(tiny, requests, enable_lora=True, **starved, **layout) == tokens(tiny, requests, enable_lora=True)


@pytest.mark.slow
def test_resources_that_cannot_be_placed(site, tiny, monkeypatch):
    monkeypatch.setattr("rayllm.deployments.executor.offline.PLACEMENT_TIMEOUT_S", 1)
    with pytest.raises(SetupError, match=r"needs a node with 0.3 CPU, 2 GPU. Free in the cluster: .* CPU, 0 GPU"):
        LLM(tiny, device="cuda", tensor_parallel_size=2)


def test_a_missing_nccl_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    with pytest.raises(SetupError, match=r"pip install 'rayllm\[cuda1\d\]' nvidia-nccl"):
        load_nccl()
