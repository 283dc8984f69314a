"""Builds one rank's `Decoder`, layer by layer."""

from dataclasses import replace

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.layers.decoder_layer import Layer, Mixer, Mlp, ParallelLayer, PostNormLayer, SequentialLayer
from rayllm.engine.layers.feed_forward import FeedForward
from rayllm.engine.layers.per_layer import PerLayerGate
from rayllm.engine.models.architecture import NormStyle, Wiring
from rayllm.engine.models.builders.attention import AttentionBuilder
from rayllm.engine.models.builders.encoder_attention import build_encoder_attention, load_relative_bias
from rayllm.engine.models.builders.feed_forward import build_mlp
from rayllm.engine.models.builders.kv_scales import KVScales
from rayllm.engine.models.builders.latent_attention import build_latent_attention
from rayllm.engine.models.builders.moe import build_moe, build_side_moe
from rayllm.engine.models.builders.pooler import build_pooler
from rayllm.engine.models.builders.recurrent import build_delta_net, build_mamba2
from rayllm.engine.models.builders.vocabulary import VocabularyBuilder
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.positions import PositionTables
from rayllm.engine.models.specs import (
    AttentionSpec,
    ExpertStyle,
    GatedDeltaNetSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    MixerSpec,
    MlpSpec,
)
from rayllm.engine.ops.elementwise.norm import Norm


class DecoderBuilder:
    def __init__(self, loader: WeightLoader, checkpoint: Checkpoint, settings: EngineConfig) -> None:
        self.checkpoint = checkpoint
        self.settings = settings
        self.loader = loader
        self.shard = loader.shard
        self.model = loader.shard.model
        self.names = self.model.names
        self.kv_scales = KVScales(settings, loader.shard, loader.inventory)
        self.tables = PositionTables(checkpoint.max_model_len, loader.copier.device)
        self.relative_bias = load_relative_bias(loader)

    def decoder(self) -> Decoder:
        loader, ranks, vocabulary = self.loader, self.shard.ranks, VocabularyBuilder(self.loader)
        loader.lora_targets.elsewhere = tuple(self.modules_of_other_stages())
        loader.inventory.excuse(loader.lora_targets.elsewhere)
        drafts = ranks.is_last_stage and self.settings.draft_head
        embedding = vocabulary.embedding() if ranks.is_first_stage or self.model.per_layer_size or drafts else None
        pools = self.checkpoint.pooling is not None
        loader.inventory.excuse([self.names.head] if pools else [])
        return Decoder(
            shard=self.shard,
            embedding=embedding if ranks.is_first_stage else None,
            per_layer_embedding=vocabulary.per_layer_embedding(embedding)
            if embedding and self.model.per_layer_size
            else None,
            layers=[self.layer(index) for index in self.shard.layers],
            final_norm=self.norm("", self.names.final_norm, self.model.final_norm) if ranks.is_last_stage else None,
            head=vocabulary.head(embedding) if ranks.is_last_stage and not pools else None,
            lora_targets=loader.lora_targets,
            pooler=build_pooler(loader, self.checkpoint, self.settings) if ranks.is_last_stage and pools else None,
            draft_embedding=embedding if drafts else None,
        )

    def modules_of_other_stages(self) -> list[str]:
        names, ranks = self.names, self.shard.ranks
        project_in, project_out = names.projections or (None, None)
        layers = [f"{names.layers}.{i}" for i in range(self.model.layers) if i not in self.shard.layers]
        embeddings, classifier = [names.embedding, names.positions, names.token_types], self.model.classifier
        first = [] if ranks.is_first_stage else [*embeddings, names.embedding_norm, project_in]
        heads = [names.head, classifier.out, classifier.dense, classifier.norm]
        last = [] if ranks.is_last_stage else [names.final_norm, *heads, project_out]
        return [name for name in (*first, *layers, *last) if name]

    def norm(self, prefix: str, name: str | None, style: NormStyle | None = None) -> Norm | None:
        return self.loader.norm(prefix + name, style=style) if name else None

    def layer(self, index: int, prefix: str | None = None) -> Layer:
        model, names, loader = self.model, self.names, self.loader
        spec, prefix = model.specs[index], prefix or f"{names.layers}.{index}."
        is_normed = spec.mixer and (index or not model.quirks.first_mixer_unnormed)
        mixer_norm = self.norm(prefix, names.attention_norm) if is_normed else None
        mixer = self.mixer(spec.mixer, prefix, index, mixer_norm) if spec.mixer else None
        mlp_norm = self.norm(prefix, names.mlp_norm) if spec.feed_forward else None
        mlp = self.mlp(spec.feed_forward, prefix) if spec.feed_forward else None
        if model.wiring is not Wiring.SEQUENTIAL:
            assert mixer_norm and mixer and mlp, "only a sequential layer can lack a half"
            if model.wiring is Wiring.PARALLEL:
                return ParallelLayer(mixer_norm, mixer, mlp_norm, mlp)
            assert mlp_norm, "only parallel branches can share a norm"
            return PostNormLayer(mixer_norm, mixer, mlp_norm, mlp)
        if mixer_norm and mixer:
            mixer_norm = replace(mixer_norm, fp8_scale=mixer.projection.fp8_scale)
        if mlp_norm and isinstance(mlp, FeedForward):
            mlp_norm = replace(mlp_norm, fp8_scale=mlp.up.fp8_scale)
        return SequentialLayer(
            *(mixer_norm, mixer, mlp_norm, mlp),
            mixer_out_norm=self.norm(prefix, names.attention_out_norm, model.out_norm),
            mlp_out_norm=self.norm(prefix, names.mlp_out_norm, model.out_norm),
            branch_scale=model.branch_scale,
            side_moe=build_side_moe(loader, prefix, spec.side_experts) if spec.side_experts else None,
            per_layer=self.per_layer_gate(prefix, index) if model.per_layer_size else None,
            stream_scale=float(loader.inventory.take(prefix + names.stream_scale, 1)) if names.stream_scale else 1.0,
        )

    def mixer(self, spec: MixerSpec, prefix: str, index: int, input_norm: Norm | None) -> Mixer:
        if isinstance(spec, AttentionSpec) and not self.model.causal:
            builder = AttentionBuilder(self.loader, self.tables, self.kv_scales, spec, prefix, index)
            return build_encoder_attention(builder, self.relative_bias)
        assert input_norm, "it bounds what the cache will hold"
        if isinstance(spec, AttentionSpec):
            return AttentionBuilder(self.loader, self.tables, self.kv_scales, spec, prefix, index).build(input_norm)
        if isinstance(spec, LatentAttentionSpec):
            return build_latent_attention(self.loader, self.tables, self.kv_scales, spec, prefix, index, input_norm)
        if isinstance(spec, GatedDeltaNetSpec):
            return build_delta_net(self.loader, spec, prefix)
        assert isinstance(spec, Mamba2Spec)
        return build_mamba2(self.loader, spec, prefix)

    def mlp(self, spec: MlpSpec | ExpertStyle, prefix: str) -> Mlp:
        if isinstance(spec, MlpSpec):
            return build_mlp(self.loader, prefix, spec.size)
        return build_moe(self.loader, prefix, spec)

    def per_layer_gate(self, prefix: str, index: int) -> PerLayerGate:
        loader, size, hidden = self.loader, self.model.per_layer_size, self.model.hidden_size
        return PerLayerGate(
            index - self.shard.layers.start,
            loader.replicated(f"{prefix}per_layer_input_gate", size, hidden),
            self.model.activation,
            loader.replicated(f"{prefix}per_layer_projection", hidden, size),
            loader.norm(f"{prefix}post_per_layer_input_norm"),
        )
