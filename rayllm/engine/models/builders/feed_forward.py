"""Puts one rank's share of a layer's feed-forward together, plain or a mixture of experts."""

from dataclasses import dataclass, replace

from torch import Tensor

from rayllm.engine.layers.feed_forward import FeedForward, MoE
from rayllm.engine.layers.linear import Linear
from rayllm.engine.models.architecture import ExpertStyle
from rayllm.engine.models.builders.weight_loader import StoredLinear, WeightLoader
from rayllm.engine.models.shard import Shard
from rayllm.engine.ops.moe.experts import Experts
from rayllm.engine.weights.weight import Dense, LazyWeight

ACTIVATION_SCALES = ("mlp.act.scales", "mlp.gelu_impl.scales", "ffn.act.scales")


@dataclass(frozen=True)
class FeedForwardBuilder:
    shard: Shard
    parts: WeightLoader

    def of_layer(self, prefix: str, index: int) -> FeedForward | MoE:
        model, names = self.shard.model, self.shard.model.names
        if model.experts and index not in model.experts.plain_layers:
            return self.mixture(prefix, model.experts)
        plain = self.plain([prefix + name for name in names.up], prefix + names.down, model.mlp_size)
        return replace(plain, divisors=self.divisors(prefix))

    def plain(self, ups: list[str], down: str, size: int) -> FeedForward:
        model = self.shard.model
        up_pieces, whole_down = self.stored(ups, down, size)
        up = self.parts.fuse(up_pieces)
        return FeedForward(
            up, self.parts.split_inputs(whole_down, self.shard.share(size)), model.activation, model.gated
        )

    def stored(self, ups: list[str], down: str, size: int) -> tuple[list[StoredLinear], StoredLinear]:
        """This rank's pieces of the first projection, and all of the second."""
        model, share = self.shard.model, self.shard.share(size)
        options = model.mlp_bias, model.quirks.transposed
        fused = 2 if model.gated and len(ups) == 1 else 1
        stored = [self.parts.stored(name, fused * size, model.hidden_size, *options) for name in ups]
        halves = [range(half * size + share.start, half * size + share.stop) for half in range(fused)]
        pieces = [matrix.select(rows) for matrix in stored for rows in halves]
        return pieces, self.parts.stored(down, model.hidden_size, size, *options)

    def divisors(self, prefix: str) -> Tensor | None:
        size, inventory = self.shard.model.mlp_size, self.parts.inventory
        share = self.shard.share(size)
        found = [inventory.take(prefix + name, size) for name in ACTIVATION_SCALES if prefix + name in inventory]
        return self.parts.copier.place([found[0][share.start : share.stop]]) if found else None

    def mixture(self, prefix: str, style: ExpertStyle) -> MoE:
        model = self.shard.model
        parts = self.parts
        inventory = self.parts.inventory
        # transformers 5 can save any family's experts fused, and then calls the block `mlp`.
        block = prefix + ("mlp" if f"{prefix}mlp.experts.gate_up_proj" in inventory else style.block)
        rows = [inventory.take(f"{block}.{style.router}.weight", style.count, model.hidden_size)]
        shared = None
        if style.shared_size:
            rows.append(inventory.take(f"{block}.shared_expert_gate.weight", 1, model.hidden_size))
            *ups, down = (f"{block}.shared_expert.{name}" for name in style.matrices)
            shared = self.plain(ups, down, style.shared_size)
        padding = rows[0].new_zeros(-sum(map(len, rows)) % 8, model.hidden_size)
        router = Linear(Dense(parts.copier.place([*rows, padding])))
        ups_of_all, downs = zip(*(self.expert(f"{block}.experts", style, e) for e in range(style.count)), strict=True)
        up = parts.pack([piece for pieces in ups_of_all for piece in pieces])
        down_shares = parts.pack([whole.select_inputs(self.shard.share(style.size)) for whole in downs])
        experts = Experts(up, down_shares, model.activation, style.top_k, style.renormalized)
        return MoE(router, style.count, experts, shared, parts.group)

    def expert(self, experts: str, style: ExpertStyle, index: int) -> tuple[list[LazyWeight], LazyWeight]:
        """As `stored`. A checkpoint keeps its experts apart, or stacked in one of two ways."""
        hidden = self.shard.model.hidden_size
        size = style.size
        take = self.parts.inventory.take
        if f"{experts}.gate_up_proj" in self.parts.inventory:
            gate, up = take(f"{experts}.gate_up_proj", style.count, 2 * size, hidden)[index].chunk(2)
            down = take(f"{experts}.down_proj", style.count, hidden, size)[index]
        elif style.stacked:
            stacks = (take(f"{experts}.{name}", style.count * size, hidden) for name in style.matrices)
            gate, up, down = (stack[index * size : (index + 1) * size] for stack in stacks)
            down = down.T
        else:
            *up_names, down_name = (f"{experts}.{index}.{name}" for name in style.matrices)
            pieces, whole = self.stored(up_names, down_name, size)
            return [piece.weight for piece in pieces], whole.weight
        ups = [self.parts.ordinary(experts, matrix).select_outputs(self.shard.share(size)) for matrix in (gate, up)]
        return ups, self.parts.ordinary(experts, down)
