"""Several ranks, as Ray actors, give the tokens of one, and never hang for ever."""

import sys
import threading
from contextlib import contextmanager

import psutil
import pytest
import ray
from safetensors.torch import load_file

from rayllm import LLM, EngineError, LoRARequest, SamplingParams, SetupError
from rayllm.deployments.executor.placement import place
from rayllm.deployments.executor.worker_actor import WorkerActor
from rayllm.deployments.executor.worker_group import WorkerGroup
from rayllm.deployments.settings import ModelSettings
from rayllm.engine.progress import ProgressBar
from tests.checkpoints import make_checkpoint
from tests.references import make_adapter

pytestmark = pytest.mark.slow
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # actors cannot import a test
PROMPTS = ["The capital of France is", "one, two, three, four, one, two, three,", "Once upon a time, " * 6]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=12, prompt_logprobs=1),
    SamplingParams(temperature=0.8, seed=1, max_tokens=12, logits_processors=[lambda _, logits: logits.flip(0)]),
    SamplingParams(seed=2, n=2, max_tokens=12, guided_regex="[a-z ]{8,30}", repetition_penalty=1.1),
]
SMALL_STEPS = {"device": "cpu", "max_num_batched_tokens": 24, "max_num_seqs": 3}


def tokens(llm, lora_request=None):
    outputs = llm.generate(PROMPTS * 2, PARAMS * 2, lora_request=lora_request)
    ranks = [[entry.rank for entry in position.values()] for position in outputs[0].prompt_logprobs[1:]]
    return [[choice.token_ids for choice in output.outputs] for output in outputs], ranks


def test_ranks_stages_adapters_drafts_and_swap_together(site, tiny, tmp_path):
    make_adapter(tmp_path, tiny, target_modules=["q_proj", "v_proj", "o_proj", "down_proj", "embed_tokens", "lm_head"])
    requests = [LoRARequest("a", 1, tmp_path), None] * 3
    starved = {"max_model_len": 128, "num_gpu_blocks_override": 9, "swap_space": 0.01, "speculative_model": tiny}
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "max_parallel_loading_workers": 1}
    with LLM(tiny, enable_lora=True, **SMALL_STEPS) as llm:
        expected = tokens(llm, requests)
    with LLM(tiny, enable_lora=True, **SMALL_STEPS, **starved, **layout) as llm:
        assert tokens(llm, requests) == expected and llm.stats().accepted_tokens
        llm.sleep(level=2)
        llm.update_weights(make_checkpoint(tmp_path / "other", seed=1), "other")
        llm.wake_up()
        assert tokens(llm, requests) != expected and llm.generate("a")[0].weight_version == "other"
        weights = load_file(f"{tiny}/model.safetensors")
        with pytest.raises(SetupError, match="embed_tokens"):  # which only the followers need
            llm.update_weights(weights | {"model.embed_tokens.weight": weights["lm_head.weight"][1:]})
        llm.update_weights(weights)
        assert tokens(llm, requests) == expected


def test_three_ranks_and_then_one_of_them_halts(site, tmp_path):
    model = make_checkpoint(tmp_path, "gpt2", hidden_size=96, num_attention_heads=3)
    with LLM(model, **SMALL_STEPS) as llm:
        expected = tokens(llm)
    with LLM(model, tensor_parallel_size=3, step_timeout_s=8, **SMALL_STEPS) as llm:
        assert tokens(llm) == expected
        pid = ray.get(llm.llm_engine.core.workers.ranks[2].__ray_call__.remote(lambda _: psutil.Process().pid))
        psutil.Process(pid).suspend()
        with pytest.raises(EngineError, match=r"(?s)Rank 0 is at:.*in receive.*Rank 2 does not answer.*step_timeout_s"):
            llm.generate("a")
        psutil.Process(pid).kill()


class StuckActor(WorkerActor):
    """Its download is slower than the limit, and then it hangs."""

    def init_device(self, *arguments):
        pass

    def init_distributed(self, driver):
        if self.settings.ranks > 1:
            threading.Event().wait()

    def load_model(self, model):
        with ProgressBar() as download:
            for _ in range(10):
                threading.Event().wait(0.5)
                download.update()
        self.after_the_download()

    def after_the_download(self):
        threading.Event().wait()


@contextmanager
def stuck_workers(**engine):
    placement = place(ModelSettings.parse({"model": "m", "engine": engine}), cluster_has_gpus=False)
    group = ray.util.placement_group(placement.bundles)
    workers = WorkerGroup("m", placement, group, StuckActor)
    ray.get([rank.locate.remote() for rank in workers.ranks])
    try:
        yield workers
    finally:
        ray.util.remove_placement_group(group)


def test_ranks_that_never_connect(site):
    message = r"(?s)Rank 0 is at:.*Rank 1 is at:.*did not connect.*step_timeout_s.*NCCL_SOCKET_IFNAME"
    with stuck_workers(tensor_parallel_size=2, step_timeout_s=2) as workers, pytest.raises(EngineError, match=message):
        workers.start()


def test_a_start_is_cut_only_when_it_makes_no_progress(site):
    message = r"(?s)in after_the_download.*did not load.*startup_timeout_s"
    with stuck_workers(startup_timeout_s=3) as workers, pytest.raises(EngineError, match=message):
        workers.start()


def test_resources_that_cannot_be_placed(site, tiny, monkeypatch):
    monkeypatch.setattr("rayllm.deployments.executor.offline.PLACEMENT_TIMEOUT_S", 1)
    with pytest.raises(SetupError, match=r"needs a node with 0.3 CPU, 2 GPU. Free in the cluster: .* CPU, 0 GPU"):
        LLM(tiny, device="cuda", tensor_parallel_size=2)
