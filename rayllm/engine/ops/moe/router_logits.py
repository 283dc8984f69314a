"""A router's GEMM. Its logits stay in float32, since rounding them would change which experts are chosen."""

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.gemm.linear import linear


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not uses_kernels(x) or not len(x):
        return linear(x.float(), weight.float(), None if bias is None else bias.float())
    logits = x.new_empty(len(x), len(weight), dtype=torch.float32)
    kernels().router_logits(logits, x, weight, bias)
    return logits
