"""Encoders: BERT and its relatives."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, ClassifierStyle, Names, Quirks, Wiring, layer_norm
from rayllm.engine.models.config import Config
from rayllm.engine.models.positions import read_rope

NAMES = Names(
    base="bert.|roberta.|mpnet.|distilbert.",
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    final_norm=None,
    layers="encoder.layer",
    attention_norm="attention.output.LayerNorm",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    mlp_norm="output.LayerNorm",
    up=("intermediate.dense",),
    down="output.dense",
)
PRETRAINING_HEADS = ("pooler", "cls", "lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector")


def bert(config: Config) -> Architecture:
    config.require(position_embedding_type="absolute", is_decoder=False)
    heads = config["num_attention_heads"]
    return Architecture(
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        vocab_size=config["vocab_size"],
        norm=layer_norm(config.get("layer_norm_eps", 1e-12)),
        wiring=Wiring.POST_NORM,
        heads=heads,
        kv_heads=heads,
        head_size=config["hidden_size"] // heads,
        causal=False,
        qkv_bias=True,
        attention_out_bias=True,
        learned_positions=config["max_position_embeddings"],
        token_types=config.get("type_vocab_size", 2),
        mlp_size=config["intermediate_size"],
        activation=config.activation("hidden_act", "gelu"),
        gated=False,
        mlp_bias=True,
        classifier=ClassifierStyle("classifier", bias=True, dense="pooler.dense"),
        names=NAMES,
        quirks=Quirks(ignored=(*PRETRAINING_HEADS, "embeddings.position_ids", "embeddings.token_type_ids")),
    )


def roberta(config: Config) -> Architecture:
    """Its positions are counted from after the id of the padding token."""
    model, padding_id = bert(config), config.get("pad_token_id", 1)
    return replace(
        model,
        learned_positions=model.learned_positions - padding_id - 1,
        classifier=ClassifierStyle("classifier.out_proj", bias=True, dense="classifier.dense"),
        quirks=replace(model.quirks, skipped_positions=padding_id + 1, skips_padding=True),
    )


def mpnet(config: Config) -> Architecture:
    config.require(relative_attention_num_buckets=32, pad_token_id=1)
    names = replace(
        NAMES,
        token_types=None,
        relative_bias="encoder.relative_attention_bias",
        attention_norm="attention.LayerNorm",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
    )
    return replace(roberta(config), token_types=0, names=names)


def distilbert(config: Config) -> Architecture:
    renamed = {
        "num_hidden_layers": config["n_layers"],
        "num_attention_heads": config["n_heads"],
        "hidden_size": config["dim"],
        "intermediate_size": config["hidden_dim"],
        "hidden_act": config.get("activation"),
    }
    names = replace(
        NAMES,
        token_types=None,
        layers="transformer.layer",
        attention_norm="sa_layer_norm",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        mlp_norm="output_layer_norm",
        up=("ffn.lin1",),
        down="ffn.lin2",
    )
    classifier = ClassifierStyle("classifier", bias=True, dense="pre_classifier", activation="ReLU")
    return replace(bert(config.with_values(**renamed)), token_types=0, classifier=classifier, names=names)


def modernbert(config: Config) -> Architecture:
    config.require(rope_scaling=None, classifier_activation="gelu")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size, period = config["hidden_size"] // heads, config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or ["sliding_attention" if i % period else "" for i in range(layers)]
    ropes, global_theta = config.section("rope_parameters"), config.get("global_rope_theta", 160_000)
    local_theta = config.with_defaults(local_rope_theta=10_000).get("local_rope_theta", global_theta)
    rope, window_rope = (
        read_rope(config.with_values(rope_parameters=ropes.get(kind), rope_theta=theta), head_size)
        for kind, theta in (("full_attention", global_theta), ("sliding_attention", local_theta))
    )
    return Architecture(
        layers=layers,
        hidden_size=config["hidden_size"],
        vocab_size=config["vocab_size"],
        norm=layer_norm(config.get("norm_eps", 1e-5), config.get("norm_bias", False)),
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        causal=False,
        qkv_bias=config.get("attention_bias", False),
        attention_out_bias=config.get("attention_bias", False),
        windows=tuple(config.get("local_attention", 128) // 2 * (kind == "sliding_attention") for kind in kinds),
        rope=rope,
        window_rope=window_rope,
        mlp_size=config["intermediate_size"],
        activation=config.activation("hidden_activation", "gelu"),
        mlp_bias=config.get("mlp_bias", False),
        classifier=ClassifierStyle(
            "classifier", True, "head.dense", config.get("classifier_bias", False), "GELU", norm="head.norm"
        ),
        names=Names(
            embedding="embeddings.tok_embeddings",
            embedding_norm="embeddings.norm",
            final_norm="final_norm",
            attention_norm="attn_norm",
            qkv=("attn.Wqkv",),
            attention_out="attn.Wo",
            mlp_norm="mlp_norm",
            up=("mlp.Wi",),
            down="mlp.Wo",
        ),
        quirks=Quirks(first_mixer_unnormed=True, ignored=("head", "decoder")),
    )
