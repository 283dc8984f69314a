"""After an update, an engine gives the bits of a fresh one on those weights."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from rayllm import LLM, EngineError, LLMEngine, LoRARequest, SamplingParams, SetupError
from rayllm.engine.worker import weight_broadcast
from rayllm.engine.worker.control import WorkerControl
from rayllm.engine.worker.weight_channels import SocketChannel
from rayllm.rl import SharedWeights, WeightSender
from tests.checkpoints import edit_config, make_checkpoint, make_model
from tests.models.cases import CASES
from tests.models.drive import DEVICES
from tests.models.test_quantized import quantize
from tests.references import make_adapter
from tests.threaded_ranks import split_into_ranks

SMALL = {"max_model_len": 128, "num_gpu_blocks_override": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
PROMPTS = [list(range(40)), [5, 7, 9]]
PARAMS = SamplingParams(max_tokens=4, ignore_eos=True, seed=0, logprobs=3)


def answers(llm, **options):
    """The long prompt would hit any block that the old weights had left."""
    outputs = llm.generate(PROMPTS, PARAMS, use_tqdm=False, **options)
    return [(one.num_cached_tokens, one.outputs[0].logprobs) for one in outputs]


def uncached(llm):
    llm.reset_prefix_cache()
    return answers(llm)


def fresh(folder, device="cpu", **settings):
    with LLM(folder, device=device, **SMALL | settings) as llm:
        return answers(llm)


def tensors_of(folder, device="cpu"):
    return load_file(folder / "model.safetensors", device=device)


def broadcast(llm, tensors, sender=None, ranks=1):
    sender = sender or WeightSender(tensors, ranks)
    with ThreadPoolExecutor(1) as trainer:
        sent = trainer.submit(sender.send, tensors)
        try:
            llm.update_weights(pickle.loads(pickle.dumps(sender.broadcast_for())))
        finally:
            sent.result()


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def engine(tiny):
    with LLM(tiny, device="cpu", swap_space=0.001, **SMALL) as llm:
        yield llm


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama-tied", {"enable_lora": True}),
        ("qwen3_moe", {"quantization": "fp8"}),
        ("llama", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("gpt_oss", {}),
        ("qwen3_next", {}),
        ("nemotron_h", {}),
        ("deepseek_v32", {}),
        ("gemma4_text-e", {}),
    ],
)
def test_from_dummy_weights_to_a_folder_and_to_a_trainers_tensors(tmp_path, case, settings, device):
    family = case.split("-")[0]
    first, second = (make_checkpoint(tmp_path / str(seed), family, seed, **CASES[case]) for seed in (1, 2))
    trainer = make_model(family, 2, **CASES[case]).to(device)  # its experts are stacked, and a checkpoint's apart
    with LLM(first, device=device, load_format="dummy", **SMALL | settings) as llm:
        answers(llm)
        llm.update_weights(first)
        assert answers(llm) == fresh(first, device, **settings)
        names = {
            name.replace("model.", "backbone.", family == "nemotron_h"): x for name, x in trainer.state_dict().items()
        }
        llm.update_weights(names.items())
        assert answers(llm) == fresh(second, device, **settings)


@pytest.mark.parametrize("name", ["gptq-8-own-orders", "fp8-static", "nvfp4"])
def test_a_quantized_checkpoint(tmp_path, name):
    folder, _ = quantize(tmp_path, name)
    spoiled = {key: x * 2 if x.dtype == torch.float32 else x for key, x in tensors_of(folder).items()}
    with LLM(folder, device="cpu", **SMALL) as llm:
        expected = answers(llm)
        broadcast(llm, spoiled)
        assert answers(llm) != expected
        llm.update_weights(folder)
        assert answers(llm) == expected
        with pytest.raises(SetupError, match="another format"):
            llm.update_weights(tmp_path / "plain")


def test_ranks_and_stages_each_hold_one_layer_of_a_broadcast(tmp_path, monkeypatch):
    settings = CASES["qwen3_moe"] | {"num_hidden_layers": 4}
    first, second = (make_checkpoint(tmp_path / str(seed), "qwen3_moe", seed, **settings) for seed in (1, 2))
    get, held = weight_broadcast.Received.get, set()

    def counting(self, *arguments):
        held.add(len({name.split(".")[2] for name in self.held if ".layers." in name}))
        return get(self, *arguments)

    monkeypatch.setattr(weight_broadcast.Received, "get", counting)
    with LLM(first, device="cpu", **SMALL) as llm, LLM(second, device="cpu", **SMALL) as expected:
        split_into_ranks(llm), split_into_ranks(expected)
        before = answers(llm)
        broadcast(llm, tensors_of(second), ranks=4)
        assert answers(llm) == answers(expected) and max(held) == 1
        # Only the last stage has a use for this one.
        partial = {name: x for name, x in tensors_of(first).items() if name != "model.norm.weight"}
        with pytest.raises(SetupError, match=r"lacks the tensor norm\.weight"):
            broadcast(llm, partial, ranks=4)
        assert uncached(llm) == uncached(expected)
        llm.update_weights(SharedWeights(tensors_of(first), ranks=4))
        assert answers(llm) == before


def test_bad_weights_change_nothing(engine, other, tmp_path):
    good, before = tensors_of(other), answers(engine)
    last = "model.layers.1.mlp.down_proj.weight"
    edit_config(changed := make_checkpoint(tmp_path / "rope"), rope_parameters={"rope_theta": 7.0})
    (make_checkpoint(tmp_path / "cut") / "model.safetensors").write_bytes(b"0" * 99)
    for weights, message in [
        ({name: x for name, x in good.items() if name != last}, "lacks the tensor layers.1.mlp.down_proj"),
        (good | {last: good[last].T}, r"is \[192, 128\]"),
        (good | {last: good[last].int()}, "torch.int32"),
        (good | {"value_head.weight": good[last]}, "no use for: value_head"),
        (good | {last: [1.0]}, "has a list"),
        (iter(()), "there are none"),
        (7, "must be a folder"),
        (SharedWeights(good, ranks=2), "ranks=2, and the engine has 1"),
        (changed, "another model.*frequencies"),
        (tmp_path / "cut", "truncated"),
        (tmp_path, "no config.json"),
    ]:
        with pytest.raises(SetupError, match=message):
            engine.update_weights(weights, "bad")
    assert uncached(engine) == before
    assert engine.generate("a", use_tqdm=False)[0].weight_version == "0"


def test_an_untied_head_cannot_replace_a_tied_one(tmp_path, other):
    with LLM(make_checkpoint(tmp_path, tie_word_embeddings=True), device="cpu", dtype="bfloat16", **SMALL) as llm:
        before = answers(llm)
        with pytest.raises(SetupError, match="tied"):
            llm.update_weights(tensors_of(other))
        assert uncached(llm) == before


def test_after_an_update_that_was_cut_short_it_serves_nothing(engine, other, monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WorkerControl, "write_weights", interrupted)
        engine.update_weights(other)
    with pytest.raises(EngineError, match="no whole weights"):
        answers(engine)
    engine.update_weights(other)
    assert answers(engine) == fresh(other)


def test_a_broadcast_whose_other_end_never_comes_changes_nothing(engine, other):
    before, sender = answers(engine), WeightSender(tensors_of(other), timeout_s=0.05)
    for message in r"stood still for 0\.05 s", "^A broadcast that has failed":
        with pytest.raises(EngineError, match=message):
            engine.update_weights(sender.broadcast_for())
    assert uncached(engine) == before
    with pytest.raises(EngineError, match="stood still"):
        WeightSender(tensors_of(other), timeout_s=0.05).send(tensors_of(other))
    with pytest.raises(SetupError, match="timeout_s must be"):
        WeightSender(tensors_of(other), timeout_s=float("inf"))


def test_a_sender_gives_the_weights_of_each_call_and_none_to_an_engine_that_is_not_there(engine, other):
    tensors = tensors_of(other)
    sender = WeightSender(zeros := {name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
    broadcast(engine, zeros, sender)
    with pytest.raises(SetupError, match=r"lack tensors that were announced: .*lm_head"):
        sender.send({name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"})
    broadcast(engine, iter(tensors.items()), sender)
    assert answers(engine) == fresh(other)
    sender.channel.timeout_s = 0.05
    with pytest.raises(EngineError, match="stood still"):  # or they would wait there, and pass for the next update's
        sender.send(zeros)


def test_after_a_broadcast_that_stops_halfway_it_serves_nothing(engine, other):
    sender = WeightSender(tensors := tensors_of(other))
    channel = weight_broadcast.join(sender.group, 1, sender.channel.timeout_s)

    def receive():  # the short limit must not cut the first tensor
        received = SocketChannel.receive(channel)
        channel.timeout_s = 0.05
        return received

    channel.receive = receive
    with pytest.raises(SetupError, match="was announced as") as failure:
        broadcast(engine, tensors | {"model.layers.1.input_layernorm.weight": torch.ones(1)}, sender)
    assert "stood still" in str(failure.value.__context__)
    with pytest.raises(EngineError, match="make a new WeightSender"):
        sender.send(tensors)
    with pytest.raises(EngineError, match="no whole weights"):
        answers(engine)
    broadcast(engine, tensors)
    assert answers(engine) == fresh(other)


def test_outputs_name_their_version_and_none_has_two(engine, other):
    versions = []
    for version in None, "step 7", 8, None:
        engine.update_weights(other, version)
        versions.append(engine.generate("a", use_tqdm=False)[0].weight_version)
    assert versions == ["1", "step 7", "8", "4"]
    engine.llm_engine.add_request("begun", "a")
    engine.llm_engine.step()
    with pytest.raises(SetupError, match="would mix two versions"):
        engine.update_weights(other)


def test_a_beam_search_cannot_go_on_with_other_weights(tiny, other):
    """Each beam fills a step. Once the one in flight has ended, the core has no sequence."""
    with LLMEngine(tiny, device="cpu", num_gpu_blocks_override=64, max_num_batched_tokens=2) as engine:
        engine.add_request("beams", "a", SamplingParams(use_beam_search=True, n=2, max_tokens=3, ignore_eos=True))
        while engine.has_unfinished_requests():
            with pytest.raises(SetupError, match="would mix two versions"):
                engine.update_weights(other)
            engine.step()


@pytest.mark.parametrize("device", DEVICES)
def test_sleep_and_an_adapter_that_outlasts_it(tiny, other, tmp_path, device):
    make_adapter(tmp_path, tiny)
    adapted, settings = {"lora_request": LoRARequest("a", 1, tmp_path)}, SMALL | {"enable_lora": True}
    with LLM(tiny, device=device, **settings) as llm, LLM(other, device=device, **settings) as expected:
        before = answers(llm, **adapted)
        llm.sleep()
        llm.wake_up(["weights"])
        with pytest.raises(EngineError, match="asleep"):
            answers(llm)
        llm.wake_up()
        assert not llm.is_sleeping() and answers(llm, **adapted) == before
        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(EngineError, match="no whole weights"):
            answers(llm)
        llm.sleep()
        llm.update_weights(other)
        assert llm.is_sleeping()
        llm.wake_up()
        assert answers(llm, **adapted) == answers(expected, **adapted)
        for call, argument in (llm.sleep, 3), (llm.wake_up, "weights"):
            with pytest.raises(SetupError, match="must be"):
                call(argument)
