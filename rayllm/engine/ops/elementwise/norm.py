"""RMSNorm and LayerNorm, computed in float32 and rounded once."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.distributed.custom_all_reduce import CustomAllReduce
from rayllm.engine.ops.elementwise.fp8 import empty_rows, quantize


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [size], or [heads, size] where each head has its own
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm if set, else RMSNorm
    weight_offset: float = 0.0  # added to the weight in float32
    fp8_scale: float | None = None  # if set, the result is quantized as `fp8.quantize` would


def normalize(
    x: Tensor,
    norm: Norm,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    summed_by: CustomAllReduce | None = None,
) -> Tensor:
    """Normalizes x [tokens, size]. With a residual, adds x to it in place and normalizes the sum. `out` may be x.

    With `summed_by`, which must take x, x is first summed over the ranks.
    """
    if not uses_kernels(x):
        normed = quantize(normalize_reference(x if residual is None else residual.add_(x), norm), norm.fp8_scale)
        return normed if out is None else out.copy_(normed)
    out = empty_rows(x, x.shape[1], norm.fp8_scale) if out is None else out
    style = norm.eps, norm.centered, norm.weight_offset, -1.0 if norm.fp8_scale is None else norm.fp8_scale
    kernels().normalize(out, x, residual, norm.weight, norm.bias, *style, summed_by and summed_by.peers)
    return out


def normalize_reference(x: Tensor, norm: Norm) -> Tensor:
    standardize = F.layer_norm if norm.centered else F.rms_norm
    weight = norm.weight.float() + norm.weight_offset if norm.weight_offset else norm.weight
    out = standardize(x.float(), x.shape[-1:], eps=norm.eps).mul_(weight)
    return (out if norm.bias is None else out.add_(norm.bias)).to(x.dtype)
