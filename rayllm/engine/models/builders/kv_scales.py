"""The scales of an FP8 KV cache: a stored number times its scale is the key or the value.

Where neither a file nor the checkpoint gives them, they follow from the weights. A norm bounds the length of
its output, and so whatever is projected from it. FP8 has a floating point, so a loose bound costs no precision.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from rayllm.config import EngineConfig
from rayllm.engine.files import read_json
from rayllm.engine.layers.linear import Projection
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.models.shard import Shard
from rayllm.engine.ops.elementwise.fp8 import FP8_MAX
from rayllm.engine.ops.elementwise.norm import Norm
from rayllm.engine.weights.inventory import Inventory
from rayllm.errors import SetupError

UNUSED = ("q_scale", "prob_scale", "q_proj.q_scale", "k_zero_point", "v_zero_point", "q_zero_point")
SPELLINGS = [
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("kv_scale", "kv_scale"),
]


class KVScales:
    def __init__(self, settings: EngineConfig, shard: Shard, inventory: Inventory) -> None:
        self.inventory = inventory
        self.needed = settings.kv_cache_dtype != "auto"
        path = settings.quantization_param_path
        self.from_file = read_scales(Path(path), shard) if path else None
        self.by_layer: dict[int, tuple[float, float]] = {}

    def of(self, module: str, layer: int, bounds: Callable[[], tuple[Tensor, Tensor]]) -> tuple[float, float]:
        """`module` is the attention that uses the cache of this layer."""
        inventory = self.inventory
        inventory.excuse(f"{module}.{name}" for name in (*UNUSED, *(name for pair in SPELLINGS for name in pair)))
        if not self.needed or layer in self.by_layer:
            return self.by_layer.get(layer, (1.0, 1.0))
        stored = next((pair for pair in SPELLINGS if f"{module}.{pair[0]}" in inventory), None)
        if self.from_file:
            key = value = self.from_file[layer]
        elif stored:  # of one for each head, the greatest suits all
            key, value = (float(inventory.find(f"{module}.{name}", (), None).max()) for name in stored)
        else:
            key, value = map(scale_for, bounds())
        if not (0 < key < math.inf and 0 < value < math.inf):
            raise SetupError(f"The KV cache's scales for layer {layer} are {key} and {value}. They must be positive.")
        self.by_layer[layer] = key, value
        return key, value

    def fitting(self, loader: WeightLoader, bound: Callable[[], Tensor]) -> float:
        """For a cache that checkpoints have no scale for."""
        if not self.needed:
            return 1.0
        loader.copier.wait(leaving=0)
        return scale_for(bound())


def scale_for(bounds: Tensor) -> float:
    """A power of two, so that replicas agree on it whatever their roundings."""
    return 2.0 ** math.ceil(math.log2(max(float(bounds.max()), 1e-6) / FP8_MAX))


def norm_bound(norm: Norm) -> Tensor:
    bound = (norm.weight.float() + norm.weight_offset).abs() * norm.weight.shape[-1] ** 0.5
    return bound if norm.bias is None else bound + norm.bias.abs()


def projection_bounds(projection: Projection, norm: Norm) -> Tensor:
    """For each output, by Cauchy-Schwarz."""
    zero = torch.zeros_like(norm.weight)[None]
    bias = projection(zero, None).float()
    columns = torch.diag(norm.weight + norm.weight_offset).split(1024)
    squares = sum((projection(part, None) - bias).square().sum(0) for part in columns)
    shift = bias if norm.bias is None else projection(norm.bias[None], None)
    return (squares * len(norm.weight)) ** 0.5 + shift[0].abs()


def read_scales(path: Path, shard: Shard) -> list[float]:
    group, values = shard.ranks.tensor, read_json(path)
    try:
        dtype = values["kv_cache"]["dtype"]
        by_rank = values["kv_cache"]["scaling_factor"]
        if dtype != "float8_e4m3fn":
            raise SetupError(f"{path} has scales for {dtype}, and the cache is float8_e4m3fn.")
        if len(by_rank) != group.size:
            raise SetupError(f"{path} has scales for {len(by_rank)} ranks, and tensor_parallel_size is {group.size}.")
        return [float(by_rank[str(group.rank)][str(layer)]) for layer in range(shard.model.layers)]
    except (KeyError, TypeError) as error:
        raise SetupError(
            f"{path} must have a number at kv_cache.scaling_factor[rank][layer], and lacks {error}."
        ) from None
