"""FP8 (e4m3) numbers, and activations quantized to them.

A quantized x is uint8 [tokens, inputs + TAIL]: each row's numbers, and then its float32 scale.
"""

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
TAIL = 128  # keeps the rows on cache lines
DYNAMIC = 0.0  # as a scale: each row gets its own


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def row_scales(x: Tensor) -> Tensor:
    """The float32 scales [rows, 1] that take each row's greatest number to FP8's."""
    return x.abs().amax(1, keepdim=True).float().clamp_(min=1e-12) / x.new_tensor(FP8_MAX, dtype=torch.float32)


def empty_rows(like: Tensor, size: int, fp8_scale: float | None) -> Tensor:
    """For a kernel's result, which is quantized if there is a scale."""
    if fp8_scale is None:
        return like.new_empty(len(like), size)
    return like.new_empty(len(like), size + TAIL, dtype=torch.uint8)


def quantize(x: Tensor, scale: float | None) -> Tensor:
    """With no scale, x stays as it is."""
    if scale is None:
        return x
    if not uses_kernels(x):
        return quantize_reference(x, scale)
    out = empty_rows(x, x.shape[1], scale)
    kernels().quantize(out, x, scale)
    return out


def quantize_reference(x: Tensor, scale: float) -> Tensor:
    out = empty_rows(x, x.shape[1], scale)
    values, scales = split(out)
    scales[:] = row_scales(x) if scale == DYNAMIC else scale
    values.copy_(to_fp8(x.float() * scales.reciprocal()))
    return out


def split(quantized: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the numbers, and of the scales [tokens, 1]."""
    return quantized[:, :-TAIL].view(FP8), quantized[:, -TAIL : 4 - TAIL].view(torch.float32)
