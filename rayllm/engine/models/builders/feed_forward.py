"""Builds one rank's share of a dense feed-forward."""

from dataclasses import replace

from rayllm.engine.layers.feed_forward import FeedForward
from rayllm.engine.models.builders.weight_loader import StoredLinear, WeightLoader

ACTIVATION_SCALES = ("mlp.act.scales", "mlp.gelu_impl.scales", "ffn.act.scales")  # AWQ's


def build_mlp(loader: WeightLoader, prefix: str, size: int) -> FeedForward:
    names, share = loader.shard.model.names, loader.shard.share(size)
    mlp = feed_forward(loader, *stored_mlp(loader, [prefix + name for name in (*names.up, names.down)], size))
    found = [
        loader.inventory.take(prefix + name, size) for name in ACTIVATION_SCALES if prefix + name in loader.inventory
    ]
    return replace(mlp, divisors=loader.copier.place([found[0][share.start : share.stop]]) if found else None)


def stored_mlp(
    loader: WeightLoader, names: list[str], size: int, inputs: int = 0
) -> tuple[list[StoredLinear], StoredLinear]:
    """The first projections, which may be one that holds [gate; up], and the second."""
    model, (*ups, down) = loader.shard.model, names
    inputs, fused = inputs or model.hidden_size, 2 if model.gated and len(ups) == 1 else 1
    firsts = [loader.stored(name, fused * size, inputs, model.mlp_bias) for name in ups]
    return firsts, loader.stored(down, inputs, size, model.mlp_bias)


def select_neurons(
    firsts: list[StoredLinear], size: int, neurons: range, interleaved: bool = False
) -> list[StoredLinear]:
    """Their gates, and then their ups."""
    if interleaved:
        return firsts[0].select_all(range(2 * neurons.start + half, 2 * neurons.stop, 2) for half in range(2))
    halves = range(0, firsts[0].share.shape[0], size)
    return [first.select(range(at + neurons.start, at + neurons.stop)) for first in firsts for at in halves]


def feed_forward(loader: WeightLoader, firsts: list[StoredLinear], second: StoredLinear) -> FeedForward:
    model, size = loader.shard.model, second.share.shape[1]
    up = loader.fuse(select_neurons(firsts, size, loader.shard.share(size)))
    return FeedForward(up, loader.row_parallel(second), model.activation, model.gated)
