"""The scales of an FP8 KV cache: a stored number times its scale is the key or the value."""

from pathlib import Path

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import read_json
from rayllm.engine.models.shard import Shard
from rayllm.engine.weights.inventory import Inventory
from rayllm.errors import SetupError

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

    def of(self, attention: str, layer: int) -> tuple[float, float]:
        """`attention` is the layer's module of that name."""
        scales = 1.0, 1.0
        for key, value in SPELLINGS:
            if f"{attention}.{key}" in self.inventory:
                take = self.inventory.take_scales
                scales = float(take(f"{attention}.{key}")), float(take(f"{attention}.{value}"))
        if self.from_file:
            scales = self.from_file[layer], self.from_file[layer]
        if not all(0 < scale < float("inf") for scale in scales):
            raise SetupError(f"The KV cache's scales for layer {layer} are {scales}. They must be positive.")
        return scales if self.needed else (1.0, 1.0)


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
