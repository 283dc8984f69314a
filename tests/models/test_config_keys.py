"""A key of config.json that changes transformers' logits is honoured or refused, and never ignored."""

import json
import re
from contextlib import suppress

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from rayllm import SetupError
from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.models.config import Config
from rayllm.engine.models.registry import describe
from tests.checkpoints import VOCAB_SIZE, edit_config, make_model
from tests.models.cases import CASES, LLAMA
from tests.models.drive import assert_same_logits, logits_of, random_sequences, reference_logits

SEQUENCES = random_sequences(VOCAB_SIZE, [40])
NOT_OF_INFERENCE = re.compile("model_type|version|dtype|token_id|drop|init|use_cache|loss|summary_|output_router")


def other_values(value):
    match value:
        case bool():
            return [not value]
        case int():
            return [2 * value + 1, value // 2]
        case float():
            return [2 * value + 0.3]
        case list():
            return [value[::-1]]
    return [True, 3] if value is None else ["relu"]


def ignored_keys(folder, model, monkeypatch, overlooked=None):
    """Those that the family never reads, though another value gives other logits from the same tensors."""
    read, get = set(), Config.get
    monkeypatch.setattr(Config, "get", lambda self, key, default=None: read.add(key) or get(self, key, default))
    model.config.save_pretrained(folder)
    describe(open_checkpoint(str(folder), EngineConfig()))
    saved, expected = json.loads((folder / "config.json").read_text()), reference_logits(model, SEQUENCES)
    unread = [key for key in saved.keys() - (read - {overlooked}) if not NOT_OF_INFERENCE.search(key)]
    changes = [(key, value) for key in unread for value in other_values(saved[key])]
    for key, value in changes:
        (folder / "config.json").write_text(json.dumps(saved | {key: value}))
        with suppress(Exception):  # transformers refuses the value, or it needs other tensors
            other = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), attn_implementation="eager")
            other.eval().load_state_dict(model.state_dict())
            if not reference_logits(other, SEQUENCES).allclose(expected, atol=1e-4):
                yield key


@pytest.mark.parametrize("name", [name for name in CASES if "text_config" not in CASES[name] and "-" not in name])
def test_no_key_is_ignored(tmp_path, monkeypatch, name):
    assert [*ignored_keys(tmp_path, make_model(name, **CASES[name]), monkeypatch)] == []


def test_an_ignored_key_would_be_found(tmp_path, monkeypatch):
    assert [*ignored_keys(tmp_path, make_model("llama", **LLAMA), monkeypatch, "rms_norm_eps")] == ["rms_norm_eps"]


def test_a_family_that_can_only_be_causal_refuses_is_causal_by_name(tmp_path):
    AutoConfig.for_model("gemma2", is_causal=False).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="is_causal"):
        describe(open_checkpoint(str(tmp_path), EngineConfig()))


@pytest.mark.parametrize("name", ["qwen2", "cohere2"])
def test_a_window_that_is_left_out_is_transformers_default(tmp_path, name):
    AutoConfig.for_model(name, **CASES[name], num_hidden_layers=2).save_pretrained(tmp_path)
    edit_config(tmp_path, drop=["sliding_window"])
    windows = describe(open_checkpoint(str(tmp_path), EngineConfig())).windows
    assert set(windows) == {0, AutoConfig.from_pretrained(tmp_path).sliding_window}


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [("gpt_oss", CASES["gpt_oss"], "rope_parameters"), ("gptj", {"num_attention_heads": 1}, "rotary_dim")],
)
def test_a_rope_that_is_left_out_is_transformers_default(tmp_path, name, settings, key):
    (model := make_model(name, **settings)).save_pretrained(tmp_path)
    edit_config(tmp_path, drop=[key])
    assert_same_logits(logits_of(tmp_path, SEQUENCES), reference_logits(model, SEQUENCES))
