"""What a model will take of memory, from its config alone."""

from types import SimpleNamespace
from typing import Any

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.layers.ranks import Ranks
from rayllm.engine.models.architecture import Architecture
from rayllm.engine.models.config import Config
from rayllm.engine.models.quantization import find_quantization, find_settings
from rayllm.engine.models.registry import describe
from rayllm.engine.models.shard import Shard
from rayllm.engine.worker.cache import CONTEXT_BYTES, CPU_CACHE_BYTES, GIB, SPARE_BYTES

STEP_BYTES = GIB  # a largest step of an 8B model, and its logits


def estimate_memory(checkpoint: Checkpoint, settings: EngineConfig, gpu_bytes: int) -> tuple[int, int]:
    """Gives the bytes of the weights, and the tokens that one replica's cache holds."""
    model = describe(Config(checkpoint.config, checkpoint.max_model_len))
    on_gpu = settings.device != "cpu"
    group: Any = SimpleNamespace(rank=0, size=settings.tensor_parallel_size)
    stages = settings.pipeline_parallel_size
    shard = Shard(model, Ranks(group, stages - 1, stages))
    is_single = settings.dtype in ("float", "float32") or (settings.dtype == "auto" and not on_gpu)
    number = 4 if is_single else 2
    tables = (1 if model.tied_head else 2) * model.vocab_size * (model.embedding_size or model.hidden_size)
    weights = int(
        tables * number + count_projections(model) * (bits_per_weight(checkpoint, settings) or 8 * number) / 8
    )
    token_bytes = 2 * len(shard.layers) * len(shard.kv_heads) * model.head_size
    token_bytes *= number if settings.kv_cache_dtype == "auto" else 1
    if settings.num_gpu_blocks_override:
        return weights, settings.num_gpu_blocks_override * settings.block_size
    if not on_gpu:
        return weights, max(CPU_CACHE_BYTES // token_bytes, checkpoint.max_model_len)
    room = (
        gpu_bytes * settings.gpu_memory_utilization
        - weights / settings.ranks
        - STEP_BYTES
        - CONTEXT_BYTES
        - SPARE_BYTES
    )
    return weights, max(0, int(room // token_bytes))


def count_projections(model: Architecture) -> int:
    experts, plain_layers = model.experts, model.layers
    widths = model.layers * 2 * (model.heads + model.kv_heads) * model.head_size
    if experts:
        plain_layers = len(set(experts.plain_layers))
        widths += (model.layers - plain_layers) * 3 * (experts.count * experts.size + experts.shared_size)
    return (widths + plain_layers * (3 if model.gated else 2) * model.mlp_size) * model.hidden_size


def bits_per_weight(checkpoint: Checkpoint, settings: EngineConfig) -> float | None:
    """With a quarter of a bit for the scales. None for ordinary weights."""
    if find_quantization(checkpoint, settings).converts:
        return 8
    if (config := find_settings(checkpoint)) is None:
        return None
    groups = [group["weights"]["num_bits"] for group in config.get("config_groups", {}).values()]
    bits = {"fp8": 8, "aqlm": 2}.get(config["quant_method"]) or max(groups, default=config.get("bits", 4))
    return (4 if bits == 3 else bits) + 0.25
