"""A trainer's tensors reach an engine on the same card, whose CUDA graphs stay; and sleep gives memory back."""

import multiprocessing
import os
import time

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.shapes import LLAMA_1B, write_model
from rayllm import LLM, EngineError, SamplingParams, SetupError
from rayllm.engine.worker.weight_broadcast import join
from rayllm.rl import SharedWeights, WeightSender
from tests.checkpoints import make_checkpoint

pytestmark = pytest.mark.gpu
SMALL = {"num_gpu_blocks_override": 1024, "max_num_seqs": 32}
PROMPTS = [list(range(length)) for length in (1, 17, 100)]
ROLLOUT = SamplingParams(n=4, max_tokens=100, ignore_eos=True, seed=0, logprobs=0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 1024}
    return [make_checkpoint(tmp_path_factory.mktemp("model"), seed=seed, **sizes) for seed in range(2)]


def roll_out(llm):
    """Each prompt with a reply, and that reply's logprobs."""
    return [
        (output.prompt_token_ids + choice.token_ids, picked(choice.logprobs, choice.token_ids))
        for output in llm.generate(PROMPTS, ROLLOUT, use_tqdm=False)
        for choice in output.outputs
    ]


def picked(logprobs, tokens):
    return [entry[token].logprob for entry, token in zip(logprobs, tokens, strict=True)]


def graphs_of(llm):
    return dict(llm.llm_engine.core.executor.state.runner.graphs)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_rollout_equals_its_scoring_and_a_fresh_engines(models, quantization):
    with LLM(models[1], quantization=quantization, **SMALL) as llm:
        expected = roll_out(llm)
    with LLM(models[0], quantization=quantization, enable_sleep_mode=True, **SMALL) as llm:
        graphs = graphs_of(llm)
        assert roll_out(llm) != expected
        llm.sleep()
        llm.wake_up()
        llm.update_weights(load_file(models[1] / "model.safetensors", device="cuda"))
        assert roll_out(llm) == expected and graphs and graphs_of(llm) == graphs
        for tokens, logprobs in expected:
            (scored,) = llm.generate([tokens], SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
            assert picked(scored.prompt_logprobs[-len(logprobs) :], tokens[-len(logprobs) :]) == logprobs


def test_sleep_gives_back_nine_tenths_and_a_full_card_only_delays_waking(tmp_path):
    def free():
        return torch.cuda.mem_get_info()[0]

    torch.cuda.empty_cache()
    before = free()
    with LLM(write_model(tmp_path, LLAMA_1B), load_format="dummy", gpu_memory_utilization=0.5) as llm:
        expected, taken = roll_out(llm), before - free()
        llm.sleep()
        assert before - free() < 0.1 * taken
        trainer = torch.zeros(free() - (1 << 30), dtype=torch.uint8, device="cuda")
        with pytest.raises(SetupError, match="no room"):
            llm.wake_up()
        del trainer
        llm.wake_up()
        assert roll_out(llm) == expected
    assert before - free() < 0.05 * taken


def train(folder, how, pipe):
    os.environ["NCCL_HOSTID"] = "trainer"  # NCCL refuses two ranks on one GPU, unless they seem to be on two hosts
    tensors = load_file(folder / "model.safetensors", device="cuda")
    if how == "ipc":
        pipe.send(SharedWeights(tensors))
    else:
        sender = WeightSender(tensors)
        pipe.send(sender.broadcast_for())
        sender.send(tensors)
    pipe.recv()


@pytest.mark.parametrize("how", ["ipc", "nccl"])
def test_a_trainer_in_another_process(models, how):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    trainer = context.Process(target=train, args=(models[1], how, theirs), daemon=True)
    trainer.start()
    theirs.close()
    with LLM(models[1], **SMALL) as llm:
        expected = roll_out(llm)
    with LLM(models[0], **SMALL) as llm:
        llm.update_weights(ours.recv())
        ours.send("done")
        assert roll_out(llm) == expected
    trainer.join()


class Dying(dict):
    def __getitem__(self, name):
        if ".layers.1." in name:
            time.sleep(1)  # for what it has sent to arrive
            os._exit(0)
        return super().__getitem__(name)


def train_unreliably(models, pipe):
    os.environ["NCCL_HOSTID"] = "trainer"
    tensors = load_file(models[1] / "model.safetensors", device="cuda")
    pipe.recv()  # the engine has started
    idle, absent, dying = (WeightSender(tensors, timeout_s=seconds) for seconds in (60, 1, 15))
    pipe.send([sender.broadcast_for() for sender in (idle, absent, dying)])
    idle.send(tensors)
    pipe.recv()
    dying.send(Dying(tensors))


def outlast_the_trainer(models, pipe):
    with LLM(models[0], **SMALL) as llm:
        first = roll_out(llm)
        pipe.send("started")
        idle, absent, dying = pipe.recv()
        llm.update_weights(idle)
        second = roll_out(llm)
        join(idle.group, 1, idle.timeout_s).timeout_s = 1  # only joining needed so long
        for weights in idle, absent:  # a kernel waits for the one, and NCCL's set-up for the other
            with pytest.raises(EngineError, match="stood still for 1 s"):
                llm.update_weights(weights)
            llm.reset_prefix_cache()
            assert roll_out(llm) == second != first
        pipe.send("die")
        with pytest.raises(EngineError, match="make a new WeightSender"):
            llm.update_weights(dying)
        with pytest.raises(EngineError, match="no whole weights"):
            roll_out(llm)
        llm.update_weights(models[0])
        assert roll_out(llm) == first


def test_a_trainer_that_does_not_send_or_never_joins_or_dies(models):
    """The engine too has a process of its own, which can be killed if it hangs."""
    context = multiprocessing.get_context("spawn")
    engine, trainer = (
        context.Process(target=target, args=(models, pipe), daemon=True)
        for target, pipe in zip((outlast_the_trainer, train_unreliably), context.Pipe(), strict=True)
    )
    engine.start()
    trainer.start()
    try:
        engine.join(120)
        assert engine.exitcode == 0
    finally:
        engine.kill()
        trainer.kill()
