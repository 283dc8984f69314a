"""A small GEMM for each head, as latent attention needs."""

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels


def batched_linear(x: Tensor, weights: Tensor) -> Tensor:
    """x [tokens, heads, inputs] and weights [heads, outputs, inputs] give [tokens, heads, outputs]."""
    if not uses_kernels(x):
        return torch.einsum("thk,hnk->thn", x, weights).contiguous()
    out = x.new_empty(len(x), *weights.shape[:2])
    kernels().batched_linear(out, x, weights)
    return out
