"""Sums the parts that several ranks have made, in float32 and in their order."""

from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels


def ordered_sum(parts: Tensor) -> Tensor:
    """Sums over the first dimension."""
    if not uses_kernels(parts):
        return ordered_sum_reference(parts)
    out = parts.new_empty(parts.shape[1:])
    kernels().ordered_sum(out, parts)
    return out


def ordered_sum_reference(parts: Tensor) -> Tensor:
    return sum(parts[1:], start=parts[0].float()).to(parts.dtype)
