"""Builds one rank's share of a gated delta net or of a Mamba-2 mixer."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.layers.recurrent import RecurrentMixer
from rayllm.engine.models.builders.weight_loader import StoredLinear, WeightLoader
from rayllm.engine.models.specs import GatedDeltaNetSpec, Mamba2Spec, RecurrentSpec
from rayllm.engine.ops.recurrent.gated_norm import GatedNorm
from rayllm.engine.ops.recurrent.plan import CONV_WIDTH
from rayllm.engine.ops.recurrent.scan import Recurrence


def own_rows(loader: WeightLoader, *sizes: int) -> list[range]:
    """This rank's rows of each of several parts that are stored one after another."""
    starts = (sum(sizes[:part]) for part in range(len(sizes)))
    shares = map(loader.shard.share, sizes)
    return [range(start + own.start, start + own.stop) for start, own in zip(starts, shares, strict=True)]


def place_rows(loader: WeightLoader, stored: Tensor, runs: list[range]) -> Tensor:
    return loader.copier.place([stored[rows.start : rows.stop] for rows in runs])


def build_conv(loader: WeightLoader, module: str, spec: RecurrentSpec, runs: list[range]) -> Tensor:
    channels = 2 * spec.key_heads * spec.key_size + spec.heads * spec.value_size
    stored = loader.inventory.take(f"{module}.conv1d.weight", channels, 1, spec.conv_width)[:, 0]
    taps = torch.cat([stored[rows.start : rows.stop] for rows in runs])
    return loader.copier.place([F.pad(taps, (CONV_WIDTH - spec.conv_width, 0)).T])


def build_delta_net(loader: WeightLoader, spec: GatedDeltaNetSpec, prefix: str) -> RecurrentMixer:
    module, model = f"{prefix}linear_attn", loader.shard.model
    keys, values = spec.key_heads * spec.key_size, spec.heads * spec.value_size
    qkv = own_rows(loader, keys, keys, values)
    if spec.by_key_head:
        pieces = projections_by_key_head(loader, spec, module)
    else:
        sizes = {"z": [values], "qkv": [keys, keys, values], "a": [spec.heads], "b": [spec.heads]}
        stored = {
            name: loader.stored(f"{module}.in_proj_{name}", sum(own), model.hidden_size) for name, own in sizes.items()
        }
        pieces = [piece for name, own in sizes.items() for piece in stored[name].select_all(own_rows(loader, *own))]
    rates, dt_bias = (loader.of_heads(f"{module}.{name}", spec.heads) for name in ("A_log", "dt_bias"))
    norm = loader.inventory.take(f"{module}.norm.weight", spec.value_size).repeat(len(rates))
    return RecurrentMixer(
        loader.fuse(pieces),
        Recurrence(build_conv(loader, module, spec, qkv), None, rates.exp(), dt_bias, None, (0.0, math.inf)),
        GatedNorm(loader.copier.place([norm]), spec.value_size, model.norm.eps, gate_first=False),
        loader.row_parallel(loader.stored(f"{module}.out_proj", model.hidden_size, values)),
    )


def projections_by_key_head(loader: WeightLoader, spec: GatedDeltaNetSpec, module: str) -> list[StoredLinear]:
    def pick(name: str, sizes: list[int], order: list[int]) -> list[StoredLinear]:
        stored = loader.stored(f"{module}.{name}", spec.key_heads * sum(sizes), loader.shard.model.hidden_size)
        starts = ((part, head * sum(sizes) + sum(sizes[:part])) for part in order for head in own)
        return stored.select_all(range(start, start + sizes[part]) for part, start in starts)

    own, ratio = loader.shard.share(spec.key_heads), spec.heads // spec.key_heads
    qkvz = [spec.key_size] * 2 + [ratio * spec.value_size] * 2
    return pick("in_proj_qkvz", qkvz, [3, 0, 1, 2]) + pick("in_proj_ba", [ratio] * 2, [1, 0])


def build_mamba2(loader: WeightLoader, spec: Mamba2Spec, prefix: str) -> RecurrentMixer:
    """Its C is the queries, its B the keys, and its x the values."""
    module, model, take = f"{prefix}mixer", loader.shard.model, loader.inventory.take
    keys, values = spec.key_heads * spec.key_size, spec.heads * spec.value_size
    z, x, b, c, dt = own_rows(loader, values, values, keys, keys, spec.heads)
    stored = loader.stored(f"{module}.in_proj", 2 * values + 2 * keys + spec.heads, model.hidden_size, spec.bias)
    convolved = own_rows(loader, values, keys, keys)[::-1]
    bias = place_rows(loader, take(f"{module}.conv1d.bias", values + 2 * keys), convolved) if spec.conv_bias else None
    rates, dt_bias, skip = (loader.of_heads(f"{module}.{name}", spec.heads) for name in ("A_log", "dt_bias", "D"))
    norm = place_rows(loader, take(f"{module}.norm.weight", values), [z])
    return RecurrentMixer(
        loader.fuse(stored.select_all([z, c, b, x, dt])),
        Recurrence(build_conv(loader, module, spec, convolved), bias, rates.exp(), dt_bias, skip, spec.dt_limit),
        GatedNorm(norm, values // spec.key_heads, model.norm.eps, gate_first=True),
        loader.row_parallel(loader.stored(f"{module}.out_proj", model.hidden_size, values, spec.bias)),
    )
