"""RMSNorm over groups of a row, with a SiLU gate after it or before it."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.common.extension import kernels, uses_kernels


@dataclass(frozen=True)
class GatedNorm:
    weight: Tensor  # of the whole row
    group_size: int
    eps: float
    gate_first: bool


def gated_norm(x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
    """It may overwrite x."""
    if not uses_kernels(x):
        return gated_norm_reference(x, gates, norm)
    kernels().gated_norm(x, gates, norm.weight, norm.group_size, norm.eps, norm.gate_first)
    return x


def gated_norm_reference(x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
    gates = F.silu(gates.float())
    groups = (x * gates if norm.gate_first else x.float()).unflatten(1, (-1, norm.group_size))
    out = F.rms_norm(groups, [norm.group_size], eps=norm.eps).flatten(1) * norm.weight
    return (out if norm.gate_first else out * gates).to(x.dtype)
