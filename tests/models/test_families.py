"""Every family that has a class in transformers gives that class's logits."""

import pytest
import torch

from tests.checkpoints import VOCAB_SIZE, make_model
from tests.models.drive import assert_same_logits, logits_of, random_sequences, reference_logits

MLP = {"intermediate_size": 192}
LLAMA = MLP | {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 9}
GEMMA = LLAMA | {"head_dim": 64}
QWEN_MOE = LLAMA | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96}


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 777.0, **settings}}


SHORT = {"original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1 + i / 8 for i in range(12)], "long_factor": [3.0] * 12}
LONG_ROPE = rope("longrope", partial_rotary_factor=0.75, **FACTORS)
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
CASES = {
    "llama": LLAMA | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    "llama-tied": LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 64},
    "llama-linear": LLAMA | rope("linear", factor=3.0),
    "qwen2": LLAMA | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen2-yarn": LLAMA | rope("yarn", factor=8.0, **SHORT),
    "qwen3": LLAMA | rope() | {"head_dim": 64, "tie_word_embeddings": True},
    "mistral": LLAMA | WINDOW | {"head_dim": 48},
    "gemma": GEMMA,
    "gemma2": GEMMA | WINDOW | CAPS | {"query_pre_attn_scalar": 50},
    "gemma3_text": GEMMA | WINDOW | LINEAR | {"sliding_window_pattern": 2},
    "phi": MLP | rope(partial_rotary_factor=0.375),
    "phi3": LLAMA | WINDOW | LONG_ROPE | {"original_max_position_embeddings": 256},
    "granite": LLAMA | MULTIPLIERS | {"logits_scaling": 2.0},
    "olmo": LLAMA | {"clip_qkv": 1.5},
    "stablelm": LLAMA | {"use_qkv_bias": True},
    "stablelm-parallel": LLAMA | {"use_parallel_residual": True, "qk_layernorm": True},
    "cohere": LLAMA | {"use_qk_norm": True, "logit_scale": 0.7},
    "cohere2": LLAMA | WINDOW | {"sliding_window_pattern": 2, "logit_scale": 0.7},
    "glm": GEMMA,
    "glm4": GEMMA,
    "starcoder2": LLAMA | WINDOW,
    "gpt2": {"n_inner": 192},
    "gpt_bigcode": {},
    "gpt_bigcode-heads": {"multi_query": False},
    "gptj": {"rotary_dim": 16},
    "gpt_neox": MLP,
    "gpt_neox-sequential": MLP | {"use_parallel_residual": False, "attention_bias": False},
    "opt": {"ffn_dim": 192, "word_embed_proj_dim": 128},
    "opt-350m": {"ffn_dim": 192, "word_embed_proj_dim": 64, "do_layer_norm_before": False},
    "bloom": {"hidden_size": 192, "num_attention_heads": 6},
    "falcon": {},
    "falcon-new": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-alibi": {"alibi": True, "parallel_attn": False, "multi_query": False, "bias": True, "attention": "sdpa"},
    "mpt": {"hidden_size": 192, "num_attention_heads": 6, "attn_config": {"clip_qkv": 2.0, "softmax_scale": 0.1}},
    "mixtral": LLAMA | WINDOW | {"num_local_experts": 4},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": QWEN_MOE | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "dbrx": {
        "d_model": 128,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 777.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_top_k": 2},
        **rope(),
    },
}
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


@pytest.mark.parametrize(
    "settings",
    [
        rope("dynamic", factor=4.0),
        rope("longrope", factor=2.0, partial_rotary_factor=0.75, **FACTORS, **SHORT),
    ],
    ids=["dynamic", "longrope"],
)
def test_rope_that_follows_the_length_has_the_frequencies_of_max_model_len(tmp_path, settings):
    """transformers takes those of the whole sequence's length, so give it one of that length."""
    model_type = "phi3" if "long_factor" in settings["rope_parameters"] else "llama"
    context = {"max_position_embeddings": 64, **SHORT} if model_type == "phi3" else {"max_position_embeddings": 32}
    model = make_model(model_type, **LLAMA, **settings, **context)
    model.save_pretrained(tmp_path)
    sequences = random_sequences(VOCAB_SIZE, [64])
    assert_same_logits(logits_of(tmp_path, sequences, max_model_len=64), reference_logits(model, sequences))
