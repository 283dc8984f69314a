"""Every family that has a class in transformers gives that class's logits."""

import pytest
import torch

from rayllm import LLM, SetupError
from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import open_checkpoint
from tests.checkpoints import VOCAB_SIZE, edit_config, make_checkpoint, make_model
from tests.models.cases import CASES, FACTORS, LLAMA, SHORT, rope
from tests.models.drive import assert_same_logits, logits_of, random_sequences, reference_logits

SEQUENCES = random_sequences(VOCAB_SIZE)


@pytest.fixture(scope="module", params=CASES)
def family(request, tmp_path_factory):
    model = make_model(request.param.split("-")[0], **CASES[request.param])
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return folder, reference_logits(model, SEQUENCES)


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 2)])
def test_logits_equal_transformers(family, ranks, stages):
    folder, expected = family
    assert_same_logits(logits_of(folder, SEQUENCES, ranks=ranks, stages=stages), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_kernels_give_them_too(family, ranks):
    folder, expected = family
    actual = logits_of(folder, SEQUENCES, "cuda", torch.float16, ranks, graphs=ranks == 1)
    # Where two experts nearly tie, rounding may choose the other for that one position.
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.quantile(0.9) < 0.01


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_saved_fused(tmp_path, model_type):
    model = make_model(model_type, **CASES[model_type])
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same_logits(logits_of(tmp_path, SEQUENCES, ranks=2), reference_logits(model, SEQUENCES))


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_follows_the_length(tmp_path, kind):
    """One sequence is within the trained context, and one as long as can be."""
    if kind == "dynamic":
        model = make_model("llama", **LLAMA, **rope(kind, factor=4.0), max_position_embeddings=32)
    else:
        settings = rope(kind, factor=2.0, partial_rotary_factor=0.75, **FACTORS, **SHORT)
        model = make_model("phi3", **LLAMA, **settings, **SHORT, max_position_embeddings=64)
    model.save_pretrained(tmp_path)
    sequences = random_sequences(VOCAB_SIZE, [32, 64])
    assert_same_logits(logits_of(tmp_path, sequences, max_model_len=64), reference_logits(model, sequences))


@pytest.mark.parametrize("other_keys", [{}, {"seq_length": 128}])
def test_dynamic_rope_stops_at_the_trained_context_by_default(tmp_path, other_keys):
    settings = rope("dynamic", factor=4.0) | other_keys
    folder = make_checkpoint(tmp_path, "llama", **LLAMA, **settings, max_position_embeddings=32)
    assert open_checkpoint(str(folder), EngineConfig()).max_model_len == 32


def test_more_experts_for_a_token_than_its_groups_hold_are_refused(tmp_path):
    folder = make_checkpoint(tmp_path, "deepseek_v3", **CASES["deepseek_v3"])
    edit_config(folder, n_routed_experts=8, n_group=4, topk_group=1, num_experts_per_tok=3)
    with pytest.raises(SetupError, match="num_experts_per_tok is 3, but a token has only 2"):
        LLM(folder, load_format="dummy")
