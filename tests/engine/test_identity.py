"""A name stands for one set of weights, and failover tells weights apart and not settings that change no token."""

import shutil

import huggingface_hub.constants
import pytest

from rayllm import LLM
from rayllm.config import EngineConfig
from rayllm.engine import identity
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.identity import pin_revisions
from tests.checkpoints import edit_config, make_checkpoint

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"))


def fingerprint(model, **settings):
    engine = EngineConfig(**settings)
    checkpoint = open_checkpoint(str(model), engine)
    return identity.fingerprint(checkpoint, engine, checkpoint.folder)


def test_a_branch_that_moves_after_the_start_changes_nothing(model, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in "models--org--model", "models--org--tokenizer":
        for commit in FIRST, SECOND:
            shutil.copytree(model, tmp_path / name / "snapshots" / commit)
        (tmp_path / name / "refs").mkdir()
        (tmp_path / name / "refs/main").write_text(FIRST)
    cache = {"download_dir": str(tmp_path)}
    pinned = pin_revisions("org/model", EngineConfig(tokenizer="org/tokenizer", **cache))
    before = fingerprint("org/model", **cache)
    with LLM("org/model", device="cpu", num_gpu_blocks_override=16, **cache) as llm:
        assert llm.llm_engine.settings.revision == FIRST  # which its ranks are given
    (tmp_path / "models--org--model/refs/main").write_text(SECOND)
    assert open_checkpoint("org/model", pinned).folder.name == pinned.tokenizer_revision == FIRST
    assert fingerprint("org/model", revision=FIRST, **cache) == before != fingerprint("org/model", **cache)


def test_a_folder_has_no_revision(model):
    assert pin_revisions(str(model), EngineConfig()) == EngineConfig()


def test_one_changed_byte_anywhere_is_other_weights_and_a_copy_is_not(model, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "HASHED_AT_ONCE", 100_000)
    identity.hash_file.cache_clear()
    seen = {fingerprint(model), fingerprint(copy := shutil.copytree(model, tmp_path / "copy"))}
    assert len(seen) == 1
    weights = bytearray((copy / "model.safetensors").read_bytes())
    for place in 70_000, 150_000, -1:
        weights[place] ^= 1
        (copy / "new").write_bytes(weights)
        (copy / "new").replace(copy / "model.safetensors")
        seen.add(fingerprint(copy))
    edit_config(copy, rms_norm_eps=0.1)
    assert len(seen | {fingerprint(copy)}) == 5
    identity.hash_file.cache_clear()


def test_only_settings_that_change_tokens_count(model):
    harmless = {"disable_log_stats": True, "max_num_seqs": 3, "swap_space": 1, "enforce_eager": True, "seed": 1}
    assert fingerprint(model, **harmless) == fingerprint(model)
    changes = {}, {"dtype": "half"}, {"kv_cache_dtype": "fp8"}, {"tensor_parallel_size": 2}, {"load_format": "dummy"}
    assert len({fingerprint(model, **change) for change in changes}) == len(changes)
