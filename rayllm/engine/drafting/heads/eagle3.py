"""EAGLE-3 heads, in the layout of its authors and SpecForge, and in that of `speculators`."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import SMALL_FILES, Checkpoint, draft_head_kind
from rayllm.engine.download import fetch
from rayllm.engine.drafting.heads.model import DraftHead, normalize_each
from rayllm.engine.drafting.model import own_settings
from rayllm.engine.files import read_json
from rayllm.engine.layers.decoder_layer import SequentialLayer
from rayllm.engine.layers.linear import Linear
from rayllm.engine.layers.vocabulary import Embedding
from rayllm.engine.models.architecture import Architecture
from rayllm.engine.models.builders.decoder import DecoderBuilder
from rayllm.engine.models.builders.vocabulary import VocabularyBuilder
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.models.config import Config
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.families.llama import llama, read_windows
from rayllm.engine.models.families.qwen import qwen3
from rayllm.engine.models.registry import describe_with
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, LayerSpec, MlpSpec
from rayllm.engine.ops.elementwise.norm import Norm
from rayllm.errors import SetupError

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Eagle3Inputs:
    input_norm: Norm | None  # of all the target's hidden states as one
    fc_norms: tuple[Norm, ...]  # or of each
    fc: Linear
    norms: tuple[Norm, Norm]  # of the embedding, and of the hidden state
    norm_before_residual: bool

    def project(self, aux: Tensor) -> Tensor:
        if self.input_norm:  # wider than the norm's kernel takes
            aux = F.rms_norm(aux, aux.shape[1:], self.input_norm.weight, self.input_norm.eps)
        if self.fc_norms:
            aux = normalize_each(aux.chunk(len(self.fc_norms), 1), self.fc_norms)
        return self.fc(aux, None)

    def join(self, embeddings: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        joined = normalize_each((embeddings, hidden), self.norms)
        return joined, hidden.copy_(joined[:, hidden.shape[1] :]) if self.norm_before_residual else hidden


@dataclass(frozen=True)
class Eagle3:
    """A `HeadDescription`."""

    checkpoint: Checkpoint
    settings: EngineConfig
    model: Architecture
    aux_layers: tuple[int, ...]
    config: Config

    @classmethod
    def open(cls, name: str, target: Architecture, max_model_len: int, settings: EngineConfig) -> Self:
        own = own_settings(settings)
        folder = fetch(name, SMALL_FILES, None, own.download_dir, own.hf_token)
        values = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        if (kind := draft_head_kind(values)) != "eagle3":
            found = f"is a head for {kind}" if kind else "has no config.json with `draft_vocab_size`"
            raise SetupError(f"The method eagle3 needs an EAGLE-3 head, and this {found}.")
        config = Config(values, max_model_len)
        config.section("eagle_config").require(use_aux_hidden_state=True)
        layer = config.section("transformer_layer_config") if config.get("transformer_layer_config") else config
        model = describe_with(describe_layers, layer)
        sizes = config.get("target_hidden_size", model.hidden_size), model.vocab_size
        if sizes != (target.hidden_size, target.vocab_size):
            raise SetupError(
                f"It was trained for a model with a hidden size of {sizes[0]} and {sizes[1]} tokens. "
                f"This model has {target.hidden_size} and {target.vocab_size}."
            )
        checkpoint = Checkpoint(name, folder, values, {}, model.vocab_size, max_model_len, ())
        return cls(checkpoint, own, model, read_aux_layers(config, target.layers), config)

    def build(self, builder: DecoderBuilder, target: Decoder) -> DraftHead:
        loader, config, size = builder.loader, self.config, self.model.hidden_size
        inventory, count = loader.inventory, len(self.aux_layers)
        inventory.excuse(["t2d", "d2t", "verifier_norm", "verifier_lm_head"])
        prefix = "midlayer." if inventory.has_module("midlayer.hidden_norm") else "layers.0."
        first = builder.layer(0, prefix)
        assert isinstance(first, SequentialLayer) and first.mixer and first.mixer_norm
        fc_norms = [f"fc_norm.{index}" for index in range(count)] if config.get("fc_norm") else []
        inputs = Eagle3Inputs(
            input_norm=loader.norm("input_norm", count * target.hidden_size) if config.get("norm_before_fc") else None,
            fc_norms=tuple(loader.norm(name, target.hidden_size) for name in fc_norms),
            fc=loader.replicated("fc", size, count * target.hidden_size),
            norms=(replace(first.mixer_norm, fp8_scale=None), loader.norm(f"{prefix}hidden_norm")),
            norm_before_residual=config.get("norm_before_residual", False),
        )
        vocab_size = self.model.vocab_size
        reduced = config.get("draft_vocab_size", vocab_size)
        has_lm_head = reduced != vocab_size or size != target.hidden_size or "lm_head.weight" in inventory
        shard = replace(loader.shard, model=replace(self.model, vocab_size=reduced))
        lm_head = VocabularyBuilder(replace(loader, shard=shard)).head(None) if has_lm_head else target.head
        assert lm_head
        return DraftHead(
            shard=loader.shard,
            embedding=self.embedding(loader, target),
            inputs=inputs,
            attention=first.mixer,
            layers=[replace(first, mixer=None, mixer_norm=None), *map(builder.layer, range(1, self.model.layers))],
            final_norm=loader.norm("norm"),
            norm_output=config.get("norm_output", False),
            lm_head=lm_head,
            vocab_size=vocab_size,
            token_ids=read_token_ids(loader, reduced, vocab_size) if reduced != vocab_size else None,
        )

    def embedding(self, loader: WeightLoader, target: Decoder) -> Embedding:
        """The target's, unless the head has one that may differ. `speculators` saves a frozen copy."""
        assert target.draft_embedding
        may_differ = "embed_tokens.weight" in loader.inventory and self.config.get("embed_requires_grad", True)
        if may_differ or target.draft_embedding.table.shape[1] != self.model.hidden_size:
            return VocabularyBuilder(loader).embedding()
        loader.inventory.excuse(["embed_tokens"])
        return target.draft_embedding


def describe_layers(config: Config) -> Architecture:
    """The first layer's attention reads an embedding beside the hidden state."""
    model = config.choose("model_type", {"llama": llama, "qwen3": qwen3}, "llama")(config)

    def vary(index: int, attention: AttentionSpec, mlp: MlpSpec | ExpertStyle) -> LayerSpec:
        return LayerSpec(attention if index else replace(attention, input_size=2 * model.hidden_size), mlp)

    windows = read_windows(config, lambda layer: config.get("use_sliding_window", False))
    return replace(model, windows=windows, tied_head=False, vary=vary)


def read_aux_layers(config: Config, count: int) -> tuple[int, ...]:
    """The target's layers whose inputs the head reads. `eagle_config` names those whose outputs it reads."""
    nested = config.section("eagle_config").get(AUX_LAYERS)
    given = config.get(AUX_LAYERS) or nested or [2, count // 2, count - 3]
    shift = int(given is nested)
    if not (isinstance(given, list) and all(isinstance(one, int) and 0 <= one + shift <= count for one in given)):
        raise SetupError(f"It reads the hidden states of layers {given}, and this model has {count} layers.")
    return tuple(layer + shift for layer in given)


def read_token_ids(loader: WeightLoader, count: int, vocab_size: int) -> Tensor:
    """`d2t` holds what to add to each of the head's ids."""
    ids = torch.arange(count)
    if not loader.inventory.is_made_up:
        ids += loader.inventory.take("d2t", count, dtype=torch.int64)
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise SetupError(f"`draft_vocab_size` and the tensor d2t give token ids outside 0 to {vocab_size - 1}.")
    return loader.copier.place([ids], torch.int64)
