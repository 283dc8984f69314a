"""Puts one rank's `Decoder` together from an architecture and a checkpoint's tensors."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.config import EngineConfig
from rayllm.engine.layers.attention import Attention
from rayllm.engine.layers.decoder_layer import Layer, ParallelLayer, PostNormLayer, SequentialLayer
from rayllm.engine.layers.feed_forward import FeedForward
from rayllm.engine.layers.linear import Linear
from rayllm.engine.layers.vocabulary import Embedding, Head
from rayllm.engine.models.architecture import Wiring
from rayllm.engine.models.builders.feed_forward import FeedForwardBuilder
from rayllm.engine.models.builders.kv_scales import KVScales
from rayllm.engine.models.builders.weight_loader import StoredLinear, WeightLoader
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.lora.targets import ModuleSlice
from rayllm.engine.models.shard import Shard, rows_of
from rayllm.engine.ops.attention.paged_attention import AttentionParams
from rayllm.engine.ops.elementwise.norm import Norm
from rayllm.engine.weights.weight import Dense


class DecoderBuilder:
    def __init__(self, shard: Shard, parts: WeightLoader, max_model_len: int, settings: EngineConfig) -> None:
        self.shard = shard
        self.parts = parts
        self.model = model = shard.model
        self.cache_scales = KVScales(settings, shard, parts.inventory)
        self.names = model.names
        self.take = parts.inventory.take
        self.place = parts.copier.place
        self.embedding_size = model.embedding_size or model.hidden_size
        device = parts.copier.device
        self.rotary = model.rope.tabulate(max_model_len, device) if model.rope else None
        self.window_rotary = model.window_rope.tabulate(max_model_len, device) if model.window_rope else None
        slopes = model.alibi_slopes[shard.heads.start : shard.heads.stop]
        self.slopes = torch.tensor(slopes, dtype=torch.float32, device=device) if slopes else None

    def decoder(self) -> Decoder:
        model, shard, ranks = self.model, self.shard, self.shard.ranks
        self.parts.lora_targets.elsewhere = tuple(self.modules_of_other_stages())
        self.parts.inventory.excuse(self.parts.lora_targets.elsewhere)
        embedding = self.embedding() if ranks.is_first_stage else None
        return Decoder(
            embedding=embedding,
            layers=[self.layer(index) for index in shard.layers],
            final_norm=self.norm(self.names.final_norm) if ranks.is_last_stage else None,
            head=self.head(embedding) if ranks.is_last_stage else None,
            heads=len(shard.heads),
            kv_heads=len(shard.kv_heads),
            head_size=model.head_size,
            hidden_size=model.hidden_size,
            vocab_size=model.vocab_size,
            lora_targets=self.parts.lora_targets,
            has_fp8_cache=self.cache_scales.needed,
        )

    def modules_of_other_stages(self) -> list[str]:
        names, ranks = self.names, self.shard.ranks
        project_in, project_out = names.projections or (None, None)
        layers = [f"{names.layers}.{i}" for i in range(self.model.layers) if i not in self.shard.layers]
        first = [] if ranks.is_first_stage else [names.embedding, names.positions, names.embedding_norm, project_in]
        last = [] if ranks.is_last_stage else [names.final_norm, names.head, project_out]
        return [name for name in (*first, *layers, *last) if name]

    def norm(self, name: str | None, prefix: str = "") -> Norm | None:
        return self.parts.norm(prefix + name, self.model.hidden_size) if name else None

    def embedding(self) -> Embedding:
        model, names = self.model, self.names
        positions = None
        if names.positions:
            skipped = model.quirks.skipped_positions
            stored = self.take(f"{names.positions}.weight", skipped + model.learned_positions, model.hidden_size)
            positions = self.place([stored[skipped:]])
        size, tokens = self.embedding_size, model.vocab_size
        share = ModuleSlice(names.embedding, (size, tokens), range(size), range(tokens))
        return Embedding(
            table=self.place_tokens(self.token_table(names.embedding, tied_to=names.head)),
            lora=self.parts.lora_targets.add([share], looks_up=True),
            group=self.parts.group,
            scale=model.embedding_scale,
            projection=self.projection(0, model.hidden_size, self.embedding_size),
            positions=positions,
            norm=self.norm(names.embedding_norm),
        )

    def head(self, embedding: Embedding | None) -> Head:
        model, names = self.model, self.names
        if embedding and self.head_is_embedding():
            table = embedding.table
        else:
            stored = self.token_table(names.head, tied_to=names.embedding)
            table = self.place_tokens(F.normalize(stored.float()) if model.quirks.unit_head_rows else stored)
        bias = self.place_tokens(self.take(f"{names.head}.bias", model.vocab_size)) if model.head_bias else None
        size = self.embedding_size
        share = ModuleSlice(names.head, (model.vocab_size, size), self.shard.tokens, range(size))
        return Head(
            projection=self.projection(1, self.embedding_size, model.hidden_size),
            tokens=Linear(Dense.placed(table, self.parts.copier), bias, self.parts.lora_targets.add([share])),
            group=self.parts.group,
            vocab_size=model.vocab_size,
            scale=model.logit_scale,
            soft_cap=model.logit_cap,
        )

    def head_is_embedding(self) -> bool:
        """Some tied checkpoints store the table twice, and a few of those have trained the two apart."""
        names, inventory = self.names, self.parts.inventory
        if not self.model.tied_head or self.model.quirks.unit_head_rows:
            return False
        if f"{names.head}.weight" not in inventory or f"{names.embedding}.weight" not in inventory:
            return True
        return self.token_table(names.head, names.embedding).equal(self.token_table(names.embedding, names.head))

    def token_table(self, name: str, tied_to: str) -> Tensor:
        inventory = self.parts.inventory
        if self.model.tied_head and f"{name}.weight" not in inventory:
            name = tied_to if f"{tied_to}.weight" in inventory else self.names.embedding
        return self.take(f"{name}.weight", self.model.vocab_size, self.embedding_size)

    def place_tokens(self, stored: Tensor) -> Tensor:
        tokens = self.shard.tokens
        share = stored[tokens.start : tokens.stop]
        return self.place([share, share.new_zeros(len(tokens) - len(share), *share.shape[1:])])

    def projection(self, which: int, outputs: int, inputs: int) -> Linear | None:
        if not self.names.projections:
            return None
        return self.parts.fuse([self.parts.stored(self.names.projections[which], outputs, inputs, bias=False)])

    def layer(self, index: int) -> Layer:
        model = self.model
        names = self.names
        prefix = f"{names.layers}.{index}."
        attention_norm = self.parts.norm(prefix + names.attention_norm, model.hidden_size)
        attention = self.attention(prefix, index)
        mlp_norm = self.norm(names.mlp_norm, prefix)
        mlp = FeedForwardBuilder(self.shard, self.parts).of_layer(prefix, index)
        if model.wiring is Wiring.PARALLEL:
            return ParallelLayer(attention_norm, attention, mlp_norm, mlp)
        assert mlp_norm, "only parallel branches can share a norm"
        if model.wiring is Wiring.POST_NORM:
            return PostNormLayer(attention_norm, attention, mlp_norm, mlp)
        out_norms = self.norm(names.attention_out_norm, prefix), self.norm(names.mlp_out_norm, prefix)
        attention_norm = replace(attention_norm, fp8_scale=attention.qkv.fp8_scale)
        if isinstance(mlp, FeedForward):
            mlp_norm = replace(mlp_norm, fp8_scale=mlp.up.fp8_scale)
        return SequentialLayer(attention_norm, attention, mlp_norm, mlp, *out_norms, model.branch_scale)

    def stored(self, name: str, outputs: int, inputs: int, bias: bool) -> StoredLinear:
        return self.parts.stored(name, outputs, inputs, bias, self.model.quirks.transposed)

    def attention(self, prefix: str, index: int) -> Attention:
        model, width = self.model, self.model.heads * self.model.head_size
        window = model.windows[index] if model.windows else 0
        qkv = self.parts.fuse(self.qkv(prefix, index))
        out = self.stored(prefix + self.names.attention_out, model.hidden_size, width, model.attention_out_bias)
        cache_scales = self.cache_scales.of(prefix + self.names.attention_out.rpartition(".")[0], index)
        return Attention(
            qkv=qkv,
            out=self.parts.split_inputs(out, self.shard.share(width)),
            head_size=model.head_size,
            scoring=AttentionParams(
                model.score_scale or model.head_size**-0.5, window, model.score_cap, self.slopes, cache_scales
            ),
            rotary=self.window_rotary if window and self.window_rotary else self.rotary,
            head_norm=self.head_norm(prefix),
            clip=model.qkv_clip,
        )

    def qkv(self, prefix: str, index: int) -> list[StoredLinear]:
        """This rank's queries, keys and values, wherever the checkpoint has them."""
        model = self.model
        quirks = model.quirks
        size = model.head_size
        heads = model.heads
        kv_heads = quirks.kv_heads_by_layer[index] if quirks.kv_heads_by_layer else model.kv_heads
        queries = list(self.shard.heads)
        keys = values = [head * kv_heads // model.kv_heads for head in self.shard.kv_heads]

        def select(name: str, stored_heads: int, chosen: list[int]) -> list[StoredLinear]:
            stored = self.stored(prefix + name, stored_heads * size, model.hidden_size, model.qkv_bias)
            return [stored.select(rows) for rows in rows_of(chosen, size)]

        if len(self.names.qkv) == 3:
            q, k, v = self.names.qkv
            return select(q, heads, queries) + select(k, kv_heads, keys) + select(v, kv_heads, values)
        if quirks.qkv_by_group:
            group = heads // kv_heads
            queries = [head + 2 * (head // group) for head in queries]
            keys = [head * (group + 2) + group for head in keys]
            values = [key + 1 for key in keys]
        else:
            keys = [heads + head for head in keys]
            values = [key + kv_heads for key in keys]
        return select(self.names.qkv[0], heads + 2 * kv_heads, queries + keys + values)

    def head_norm(self, prefix: str) -> Norm | None:
        """The norms of queries and keys as one, with a row for each of this rank's heads."""
        if not self.names.head_norms:
            return None
        model = self.model
        style = model.norm
        size = model.head_size
        rows = []
        for name, count in zip(self.names.head_norms, (model.heads, model.kv_heads), strict=True):
            name = f"{prefix}{name}.weight"
            if "{}" in name:
                weight = torch.stack([self.take(name.format(head), size) for head in range(count)])
            elif model.quirks.head_norm_per_head:
                weight = self.take(name, count, size)
            else:
                weight = self.take(name, size).expand(count, size)
            heads = self.shard.share(count)
            rows.append(weight[heads.start : heads.stop])
        return Norm(self.place(rows), None, style.eps, style.centered, style.weight_offset)
