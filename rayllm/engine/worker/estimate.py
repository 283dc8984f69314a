"""What a model will take of memory, from its config alone: it is built on torch's meta device, and measured."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.drafting.heads.loader import HeadDescription, build_head, find_head
from rayllm.engine.layers.ranks import Ranks
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.loader import build_model
from rayllm.engine.models.quantization import Quantization, find_quantization
from rayllm.engine.models.registry import describe
from rayllm.engine.models.shard import Shard
from rayllm.engine.ops.gemm.dequantize import QUANT_BLOCK_K, QuantFormat, QuantizedMatrix
from rayllm.engine.ops.gemm.onednn import suits_onednn
from rayllm.engine.rounding import round_up
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.dummy import Dummy
from rayllm.engine.weights.quantized.sliced import SlicedWeight
from rayllm.engine.worker.cache import CONTEXT_BYTES, GIB, SPARE_BYTES, count_pages, plan_layout
from rayllm.engine.worker.device import choose_dtype
from rayllm.engine.worker.state import find_draft_model, limits_of, shard_drafter

STEP_BYTES = GIB  # a largest step of an 8B model, and its logits
META = torch.device("meta")


class Estimate(NamedTuple):
    weight_bytes: int  # of all ranks
    cache_tokens: int  # that one replica holds, in sequences of max_model_len


class MetaCopier(Copier):
    def fill(self, placed: Tensor, pieces: Sequence[Tensor]) -> Tensor:
        return placed


@dataclass(frozen=True)
class Sized(SlicedWeight):
    """Stands for a quantized matrix, whose repacking would need its values."""

    bits: float

    @property
    def kind(self) -> Hashable:
        return self.bits

    def pack(self, pieces: Sequence[Self], copier: Copier) -> QuantizedMatrix:
        rows, inputs = sum(len(piece.outputs) for piece in pieces), len(self.inputs)
        stored = torch.empty(
            int(rows * round_up(inputs, QUANT_BLOCK_K) * self.bits / 8), dtype=torch.uint8, device=META
        )
        return QuantizedMatrix(QuantFormat.PLAIN, inputs, stored[:1].expand(rows, inputs))


class SizedQuantization(Quantization):
    def read(self, inventory: Any, name: str, shape: tuple[int, int]) -> Sized | None:
        scheme = self.scheme_of(inventory, name)
        bits = 8 if self.converts else scheme.bits if scheme else None
        return Sized(name, range(shape[0]), range(shape[1]), bits) if bits else None

    def read_stack(self, inventory: Any, name: str, count: int, shape: tuple[int, int], transposed: bool) -> Any:
        return [expert] * count if (expert := self.read(inventory, name, shape)) else None


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple) or (is_dataclass(value) and not isinstance(value, Shard)):
        for part in value if isinstance(value, list | tuple) else vars(value).values():
            yield from tensors_in(part)


def sized_quantization(checkpoint: Checkpoint, settings: EngineConfig) -> Quantization:
    return SizedQuantization(**vars(find_quantization(checkpoint, settings)))


def weight_bytes(
    shard: Shard,
    checkpoint: Checkpoint,
    settings: EngineConfig,
    dtype: torch.dtype,
    head: HeadDescription | None = None,
) -> int:
    plain_cache = settings.model_copy(update={"kv_cache_dtype": "auto"})  # whose scales would need the values too
    copier = MetaCopier(Dummy(torch.device("cpu")), META, dtype)
    model = build_model(shard, copier, sized_quantization(checkpoint, settings), checkpoint, plain_cache)
    draft_head = (
        head and model.head and build_head(head, model, copier, sized_quantization(head.checkpoint, head.settings))
    )
    storages = (tensor.untyped_storage() for tensor in tensors_in([model, draft_head]))
    copied = tied_head_bytes(model) if settings.device == "cpu" and suits_onednn(torch.empty(0, dtype=dtype)) else 0
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values()) + copied


def tied_head_bytes(model: Decoder) -> int:
    """oneDNN multiplies by a copy in its own layout, which the embedding cannot share."""
    head = {id(tensor) for tensor in tensors_in(model.head)}
    embeddings = tensors_in([model.embedding, model.per_layer_embedding, model.draft_embedding])
    return next((tensor.nbytes for tensor in embeddings if id(tensor) in head), 0)


def estimate_memory(checkpoint: Checkpoint, settings: EngineConfig, gpu_bytes: int) -> Estimate:
    device = torch.device("cpu" if settings.device == "cpu" else "cuda")
    dtype, limits = choose_dtype(settings, checkpoint, device), limits_of(checkpoint, settings, device.type)
    group: Any = SimpleNamespace(rank=0, size=settings.tensor_parallel_size)
    model, stages = describe(checkpoint), settings.pipeline_parallel_size
    draft, head = find_draft_model(checkpoint, settings), find_head(checkpoint, settings)
    draft_shard = shard_drafter(draft, head, Ranks(group))
    aux_bytes = (
        limits.max_num_batched_tokens * max(len(head.aux_layers), 1) * model.hidden_size * dtype.itemsize if head else 0
    )
    total, tokens = 0, []
    for stage in range(stages):
        shard = Shard(model, Ranks(group, stage, stages))
        own = weight_bytes(shard, checkpoint, settings, dtype, head)
        drafter = weight_bytes(draft_shard, *draft, dtype) if draft and draft_shard and stage == stages - 1 else 0
        total += own * group.size + drafter
        taken = own + drafter + aux_bytes + STEP_BYTES + CONTEXT_BYTES + SPARE_BYTES
        room = int(gpu_bytes * settings.gpu_memory_utilization) - taken
        layout = plan_layout(shard, draft_shard, dtype, settings.kv_cache_dtype != "auto", limits)
        tokens.append(layout.cache_tokens(count_pages(layout, settings, room if device.type == "cuda" else None)))
    return Estimate(total, min(tokens))
