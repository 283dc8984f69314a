"""LoRA, with a different adapter for each token: shrink to the rank, then expand to the outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.activation import FUSED_GATES, Activation, activate

RANK_UNIT = 16
MAX_PARTS = 3


@dataclass(frozen=True)
class LoRAWeights:
    """One projection's adapters, by slot. A fused projection has a part for each module."""

    down: Tensor  # [slots, parts * rank, inputs]
    up: Tensor  # [slots, outputs, rank], with the adapter's scale
    ranks: Tensor  # int32 [slots]: how much of the rank is in use, in whole units; the rest is zeros
    ends: tuple[int, ...]  # of each part's outputs


def lora_linear(
    x: Tensor, base: Callable[[Tensor], Tensor], lora: LoRAWeights, adapters: Tensor, gate: Activation | None = None
) -> Tensor:
    """base(x) plus each token's adapter; with a gate, f(gate) * up of that. A negative adapter is none.

    The shrink kernel runs beside the base GEMM, and relies on that one having waited for x.
    """
    out = base(x)
    if not uses_kernels(x):
        return expand(out, shrink_reference(x, lora, adapters), lora, adapters, gate)
    shrunk = x.new_empty(len(x), lora.down.shape[1])
    kernels().shrink(shrunk, x, lora.down, lora.ranks, adapters, lora.up.shape[2])
    return expand(out, shrunk, lora, adapters, gate)


def expand(base: Tensor, shrunk: Tensor, lora: LoRAWeights, adapters: Tensor, gate: Activation | None = None) -> Tensor:
    """Adds each token's adapter to `base`, in place. With a gate, it gives f(gate) * up and spoils `base`."""
    tokens, width = base.shape
    fused = uses_kernels(base) and gate in FUSED_GATES
    out = base.new_empty(tokens, width // 2) if fused else base
    if uses_kernels(base):
        kernels().expand(out, base, shrunk, lora.up, lora.ranks, adapters, *(*lora.ends, width)[:2], int(gate or 0))
    else:
        expand_reference(base, shrunk, lora, adapters)
    return out if gate is None or fused else activate(out, gate, gated=True)


def shrink_reference(x: Tensor, lora: LoRAWeights, adapters: Tensor) -> Tensor:
    out = x.new_zeros(len(x), lora.down.shape[1])
    for slot, tokens in tokens_by_slot(lora, adapters):
        out[tokens] = (x[tokens].float() @ lora.down[slot].float().T).to(x.dtype)
    return out


def expand_reference(out: Tensor, shrunk: Tensor, lora: LoRAWeights, adapters: Tensor) -> None:
    for slot, tokens in tokens_by_slot(lora, adapters):
        ups = lora.up[slot].float().tensor_split(lora.ends[:-1])
        parts = zip(shrunk[tokens].float().chunk(len(ups), 1), ups, strict=True)
        out[tokens] = (out[tokens] + torch.cat([part @ up.T for part, up in parts], 1)).to(out.dtype)


def tokens_by_slot(lora: LoRAWeights, adapters: Tensor) -> list[tuple[int, Tensor]]:
    return [(slot, adapters == slot) for slot in set(adapters.tolist()) if slot >= 0 and lora.ranks[slot]]
