"""Ranks that share one card, through CuPy's NCCL and in CUDA graphs."""

import random

import httpx
import pytest
import torch

from rayllm import LLM, SamplingParams
from tests.checkpoints import make_checkpoint
from tests.servers import serve_run, write_config

pytestmark = pytest.mark.gpu
SETTINGS = {
    "dtype": "half",
    "gpu_memory_utilization": 0.1,
    "num_gpu_blocks_override": 500,
    "max_num_batched_tokens": 600,
}
PROMPT = random.Random(0).choices(range(256), k=100)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), hidden_size=512, intermediate_size=1024)


def logits_of(llm, folder, crowd=0):
    """Of six steps, with the same tokens whatever the logits. The processor runs in an actor."""

    def record(generated, logits):
        torch.save(logits.cpu(), folder / str(len(generated)))
        return logits.index_fill(0, torch.tensor([7 + len(generated)], device=logits.device), 1e4)

    own = SamplingParams(max_tokens=6, logits_processors=[record], cache_salt=str(crowd))
    llm.generate([PROMPT[n:] for n in range(crowd + 1)], [own] + [SamplingParams(max_tokens=9)] * crowd, use_tqdm=False)
    return torch.stack([torch.load(folder / str(step)) for step in range(6)])


@pytest.mark.parametrize(("ranks", "stages"), [(2, 1), (4, 1), (2, 2)])
def test_they_match_one_rank_and_are_the_same_in_a_batch(model, tmp_path, ranks, stages):
    with LLM(model, **SETTINGS) as llm:
        expected = logits_of(llm, tmp_path)
    with LLM(model, tensor_parallel_size=ranks, pipeline_parallel_size=stages, **SETTINGS) as llm:
        alone, in_a_batch = logits_of(llm, tmp_path), logits_of(llm, tmp_path, crowd=11)
    assert alone.equal(in_a_batch)
    assert (alone - expected).norm() < 4 * torch.finfo(torch.half).eps * expected.norm()


def test_two_ranks_under_serve_run(model, tmp_path):
    def edit(args):
        args["models"] = [
            {
                "model": str(model),
                "engine": SETTINGS | {"tensor_parallel_size": 2},
                "resources": {"num_gpus": 0.4},
            }
        ]

    with LLM(model, **SETTINGS) as llm:
        (output,) = llm.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    expected = [one[token].logprob for one, token in zip(output.prompt_logprobs[1:], PROMPT[1:], strict=True)]
    config, url = write_config(tmp_path, edit=edit)
    with serve_run(config, url, tmp_path):
        body = {"prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 5, "ignore_eos": True}
        (choice,) = httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()["choices"]
    assert choice["logprobs"]["token_logprobs"][1:-5] == pytest.approx(expected, abs=0.02)
