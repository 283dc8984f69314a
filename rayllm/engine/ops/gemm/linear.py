"""Batch-invariant GEMMs: a row's result does not depend on the other rows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.common.extension import has_hopper_kernels, kernels, uses_kernels
from rayllm.engine.ops.elementwise.activation import FUSED_GATES, Activation, activate
from rayllm.engine.ops.gemm.cublas import cublas_linear
from rayllm.engine.ops.gemm.onednn import onednn_linear, prefers_onednn
from rayllm.engine.ops.gemm.tiling import BLOCK_N, SMALL_M, SMALL_M_BLOCK_N, SPLIT_K_BLOCK_N, choose_tiling

CHUNK_K = 64


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, fresh_weight: bool = False) -> Tensor:
    """x [tokens, inputs] times the transpose of weight [outputs, inputs], which may be chunk-major.

    The weight is read while the kernel before still runs, unless it is fresh from that kernel.
    """
    if not x.shape[0]:
        return x.new_empty(0, weight.shape[0])
    if not uses_kernels(x):
        return onednn_linear(x, weight, bias) if prefers_onednn(x, weight) else F.linear(x, weight, bias)
    if has_hopper_gemm(*shape_of(weight)):
        return hopper_linear(x, weight, bias, None, fresh_weight)
    return cublas_linear(x, weight, bias)


def gated_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, fresh_weight: bool = False
) -> Tensor:
    """The gated activation of a GEMM with weight = [gate; up]."""
    if uses_kernels(x) and x.shape[0] and activation in FUSED_GATES and has_hopper_gemm(*shape_of(weight)):
        return hopper_linear(x, weight, bias, activation, fresh_weight)
    return activate(linear(x, weight, bias, fresh_weight), activation, gated=True)


def has_hopper_gemm(outputs: int, inputs: int) -> bool:
    return has_hopper_kernels() and inputs % CHUNK_K == 0 and outputs % 8 == 0


def empty_chunk_major(outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A weight as [outputs, chunks, CHUNK_K], which only Hopper's GEMMs take. In memory, chunk follows chunk.

    So the rows of a stage are contiguous, and DRAM delivers them faster than 128 bytes from each of many pages.
    """
    return torch.empty(inputs // CHUNK_K, outputs, CHUNK_K, dtype=dtype, device=device).transpose(0, 1)


def shape_of(weight: Tensor) -> tuple[int, int]:
    return weight.shape[0], weight.shape[1:].numel()


def hopper_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Activation | None, fresh_weight: bool, splits: int = 1
) -> Tensor:
    """With `splits`, so many equal parts of K are summed apart and then added."""
    width, inputs = shape_of(weight)
    if splits > 1:
        block_n: Sequence[int] = SPLIT_K_BLOCK_N
    elif len(x) <= SMALL_M:
        block_n = SMALL_M_BLOCK_N
    else:
        block_n = BLOCK_N[gate is not None]
    out = x.new_empty(len(x), width if gate is None else width // 2)
    tiling = choose_tiling(len(x), width, inputs, block_n)
    kernels().linear(out, x, weight, bias, int(gate or 0), fresh_weight, splits, *tiling)
    return out
