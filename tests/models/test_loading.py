"""Checkpoints as people have them load alike, and a bad one gets a message that names the cause."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rayllm import SetupError
from tests.checkpoints import VOCAB_SIZE, edit_config, make_checkpoint, make_model
from tests.models.cases import CASES, multimodal
from tests.models.drive import assert_same_logits, load, logits_of, random_sequences, reference_logits

SEQUENCES = random_sequences(VOCAB_SIZE)
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


def test_loading_does_not_import_transformers(tmp_path):
    script = (
        "import sys; from tests.models.drive import load; load(sys.argv[1]); sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, make_checkpoint(tmp_path)]).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
def test_the_gpu_gets_the_weights_once(tmp_path, monkeypatch, stored):
    monkeypatch.setattr("rayllm.engine.weights.copier.CHUNK_BYTES", 1 << 16)
    model = make_model("llama", hidden_size=1024, intermediate_size=2048).to(stored)
    model.save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    decoder = load(tmp_path, "cuda", torch.bfloat16)
    assert torch.cuda.max_memory_allocated() - before < 1.15 * 2 * model.num_parameters()
    mlp = model.model.layers[1].mlp
    expected = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).bfloat16()
    assert decoder.layers[1].mlp.up.weight.matrix.flatten(1).cpu().equal(expected)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, **YARN}
    folder = make_checkpoint(tmp_path_factory.mktemp("original"), rope_parameters=rope)
    return folder, reference_logits(AutoModelForCausalLM.from_pretrained(folder), SEQUENCES)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def old_rope(folder, key="type"):
    edit_config(
        folder,
        drop=["rope_parameters", "dtype"],
        rope_theta=500.0,
        rope_scaling={key: "yarn", **YARN},
        torch_dtype="float32",
    )


def old_rope_with_the_new_key(folder):
    old_rope(folder, "rope_type")


def without_the_prefix(folder):
    edit_tensors(folder, lambda tensors: {key.removeprefix("model."): tensor for key, tensor in tensors.items()})


def with_leftover_buffers(folder):
    edit_tensors(folder, lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})


def as_symbolic_links(folder):
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(folder.parent / f"blob{number}")
        path.symlink_to(f"../blob{number}")


def with_other_files(folder):
    for name in (
        "consolidated.safetensors",
        "training_args.bin",
        "pytorch_model.bin",
        "._model.safetensors",
        "optimizer.pt",
    ):
        (folder / name).write_text("not these")


def in_shards(folder):
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(folder, folder.parent / "whole"))
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="300KB")


def as_a_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def saved_on_windows(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    "change",
    [
        old_rope,
        old_rope_with_the_new_key,
        without_the_prefix,
        with_leftover_buffers,
        as_symbolic_links,
        with_other_files,
        in_shards,
        as_a_pickle,
        saved_on_windows,
    ],
)
def test_checkpoints_as_people_have_them(original, folder, change):
    change(folder)
    assert_same_logits(logits_of(folder, SEQUENCES), original[1])


def test_gemma3_beside_a_vision_tower(tmp_path):
    model = make_model("gemma3_text", intermediate_size=192, num_key_value_heads=2, head_dim=32, sliding_window=9)
    tensors = {f"language_model.{key}": tensor for key, tensor in model.state_dict().items() if "lm_head" not in key}
    save_file(tensors | {"vision_tower.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    text = {key: value for key, value in model.config.to_dict().items() if key != "architectures"}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_logits(logits_of(tmp_path, SEQUENCES), reference_logits(model, SEQUENCES))


def test_kimi_k25_as_transformers_saves_it(tmp_path):
    model = make_model("kimi_k25", **multimodal(CASES["deepseek_v3"], projection_hidden_size=16))
    model.save_pretrained(tmp_path)
    assert_same_logits(logits_of(tmp_path, SEQUENCES), reference_logits(model, SEQUENCES))


@pytest.mark.parametrize(
    ("model_type", "tensor"), [("qwen3_5_text", "mtp.fc.weight"), ("deepseek_v3", "model.layers.2.eh_proj.weight")]
)
def test_layers_for_multi_token_prediction_are_set_aside(tmp_path, model_type, tensor):
    model = make_model(model_type, **CASES[model_type])
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {tensor: torch.ones(1)})
    assert_same_logits(logits_of(tmp_path, SEQUENCES), reference_logits(model, SEQUENCES))


def nest(folder):
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"architectures": ["OtherVLM"], "text_config": text}))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: truncate(folder / "model.safetensors"), "model.safetensors is truncated"),
        (
            lambda folder: (as_a_pickle(folder), truncate(folder / "pytorch_model.bin")),
            "pytorch_model.bin is truncated",
        ),
        (lambda folder: truncate(folder / "config.json"), "config.json cannot be read"),
        (
            lambda folder: (folder / "model.safetensors").unlink(),
            "has no model.safetensors or pytorch_model.bin",
        ),
        (lambda folder: (in_shards(folder), next(folder.glob("model-00002*")).unlink()), "lacks model-00002"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), r"lacks the tensor layers\.2\."),
        (lambda folder: edit_config(folder, num_hidden_layers=1), r"no use for: model\.layers\.1\."),
        (lambda folder: edit_config(folder, intermediate_size=100), r"gate_proj.weight is \[192, 128\]"),
        (lambda folder: edit_config(folder, drop=["hidden_size"]), "lacks `hidden_size`"),
        (nest, "does not know the architecture OtherVLM"),
        (lambda folder: edit_config(folder, hidden_act="xielu"), "`hidden_act` to 'xielu'"),
        (lambda folder: edit_config(folder, rope_parameters={"rope_type": "mrope"}), "rope_type` to 'mrope'"),
        (lambda folder: edit_config(folder, hidden_size="128"), "`hidden_size` in quotes"),
        (lambda folder: edit_config(folder, rope_parameters={"rope_theta": "5e5"}), "rope_theta` in quotes"),
        (lambda folder: edit_config(folder, max_position_embeddings="256"), "`max_position_embeddings` is '256'"),
        (lambda folder: edit_config(folder, rope_scaling={"type": "yarn", "factor": "4"}), "`factor` is '4'"),
        (lambda folder: edit_config(folder, file="generation_config.json", eos_token_id=["2"]), "`eos_token_id` is"),
        (lambda folder: edit_config(folder, num_key_value_heads=0), "`kv_heads` 0"),
        (lambda folder: edit_config(folder, num_attention_heads=[4]), "wrong kind"),
    ],
)
def test_a_bad_checkpoint(folder, damage, message):
    damage(folder)
    with pytest.raises(SetupError, match=message):
        load(folder)


def test_a_pickle_runs_nothing(folder):
    class Trap:
        def __reduce__(self):
            return open, (str(folder / "sprung"), "w")

    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match="more than tensors"):
        load(folder, load_format="pt")
    assert not (folder / "sprung").exists()


def test_a_layout_that_does_not_divide_the_heads(folder):
    with pytest.raises(SetupError, match="Use one of: 1, 2, 4"):
        logits_of(folder, SEQUENCES, ranks=3)


def test_the_family_of_the_documentation_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[rayllm.families]\nErnie4_5ForCausalLM = examples.family:ernie\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = make_model("ernie4_5", intermediate_size=192, head_dim=64, use_bias=True)
    model.save_pretrained(tmp_path / "model")
    assert_same_logits(logits_of(tmp_path / "model", SEQUENCES, ranks=2), reference_logits(model, SEQUENCES))
