"""GEMMs of FP8 activations with FP8 weights."""

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import has_hopper_kernels, kernels
from rayllm.engine.ops.elementwise.fp8 import split
from rayllm.engine.ops.gemm.tiling import BLOCK_N, choose_tiling


def multiplies_in_fp8(outputs: int, inputs: int, device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cpu" or dtype == torch.float32:
        return inputs % 4 == 0
    return has_hopper_kernels() and inputs % 128 == 0 and outputs % 8 == 0


def fp8_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x is quantized, and scales is float32 [outputs]."""
    if not x.is_cuda or dtype == torch.float32 or not len(x):
        return fp8_linear_reference(x, weight, scales, bias).to(dtype)
    outputs, inputs = weight.shape
    out = x.new_empty(len(x), outputs, dtype=dtype)
    kernels().linear_fp8(out, x, weight, scales, bias, *choose_tiling(len(x), outputs, inputs // 2, BLOCK_N[False]))
    return out


def fp8_linear_reference(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    values, token_scales = split(x)
    out = (values.float() @ weight.float().T) * (token_scales * scales)
    return out if bias is None else out + bias
