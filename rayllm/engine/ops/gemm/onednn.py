"""GEMMs in float32 on a CPU. For few rows, oneDNN is faster than the BLAS that torch would take."""

import torch
from torch import Tensor

FEW_ROWS = 32


def suits_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    return weight.is_mkldnn or (suits_onednn(x) and len(x) <= FEW_ROWS)


def lay_out_for_onednn(weight: Tensor) -> Tensor:
    """An opaque copy in blocks, which multiplies faster still."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
