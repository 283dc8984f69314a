"""Bidirectional attention within each of the sequences that are packed into a step. It uses no cache."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from rayllm.engine.ops.common.extension import uses_kernels
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.rounding import round_up

PADDING_STEP = 64  # a sequence's padding depends on its own length alone, so its sums do too


@dataclass(frozen=True)
class Packing:
    """Each sequence's first token, and then the number of tokens."""

    starts: np.ndarray
    device_starts: Tensor  # int32
    shared: dict[Any, Any] = field(default_factory=dict)  # what one layer leaves for later ones


@dataclass(frozen=True, eq=False)
class PackedParams:
    scale: float
    window: int = 0  # a query sees this many positions on either side; 0 for all
    bias: Tensor | None = None  # [heads, 2 * max length - 1], by the key's position less the query's

    def mask(self, length: int, like: Tensor) -> Tensor | None:
        """What is added to the scores: [1, heads or 1, length, length]."""
        if self.bias is None and not 0 < self.window < length:
            return None
        positions = torch.arange(length, device=like.device)
        offsets = positions - positions[:, None]
        if self.bias is None:
            return like.new_zeros(1, 1, length, length).masked_fill_(offsets.abs() > self.window, -torch.inf)
        middle = self.bias.shape[1] // 2
        return self.bias[None, :, offsets.clamp(-middle, middle) + middle]


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, params: PackedParams) -> Tensor:
    """All are [tokens, heads, size]. Gives [tokens, heads * size]."""
    if not uses_kernels(q):
        return packed_attention_reference(q, k, v, packing, params)
    if params.bias is not None:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # cuDNN would choose its tiles by the batch's size
            return padded_attention(q, k, v, packing, params)
    # FlashAttention takes other kernels for single queries and for a window that hides nothing. With these
    # bounds it never does, so a sequence's bits do not depend on the longest beside it.
    longest = max(int(np.diff(packing.starts).max()), params.window + 2)
    starts, window = packing.device_starts, params.window or -1
    out, *_ = torch.ops.aten._flash_attention_forward(
        *(q, k, v, starts, starts, longest, longest, 0.0, False, False),
        scale=params.scale,
        window_size_left=window,
        window_size_right=window,
    )
    return out.flatten(1)


def packed_attention_reference(q: Tensor, k: Tensor, v: Tensor, packing: Packing, params: PackedParams) -> Tensor:
    out, masks = q.new_empty(q.shape), packing.shared
    for start, end in pairwise(packing.starts.tolist()):
        if (key := (params.window, end - start)) not in masks:
            masks[key] = params.mask(end - start, q)
        queries, keys, values = (x[None, start:end].transpose(1, 2) for x in (q, k, v))
        rows = F.scaled_dot_product_attention(queries, keys, values, masks[key], scale=params.scale, enable_gqa=True)
        out[start:end] = rows[0].transpose(0, 1)
    return out.flatten(1)


def padded_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, params: PackedParams) -> Tensor:
    """For a bias, which FlashAttention does not take. Sequences of about one length go in one call."""
    if "padded" not in packing.shared:
        packing.shared["padded"] = pad_sequences(packing.starts, params, q)
    groups, places = packing.shared["padded"]
    results = []
    for tokens, mask in groups:
        queries, keys, values = (x[tokens].transpose(1, 2) for x in (q, k, v))
        rows = F.scaled_dot_product_attention(queries, keys, values, mask, scale=params.scale)
        results.append(rows.transpose(1, 2).flatten(2).flatten(0, 1))
    return torch.cat(results).index_select(0, places)


def pad_sequences(starts: np.ndarray, params: PackedParams, like: Tensor) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """Gives each group's tokens [rows, span] and mask, and where each token lies among all the groups' results."""
    lengths, by_span = np.diff(starts), defaultdict(list)
    for row, length in enumerate(lengths.tolist()):
        by_span[round_up(length, PADDING_STEP)].append(row)
    groups, places, taken = [], np.empty(starts[-1], np.int64), 0
    for span, rows in by_span.items():
        is_real = np.arange(span) < lengths[rows, None]
        tokens = starts[rows, None] + np.arange(span) * is_real
        places[tokens[is_real]] = taken + np.flatnonzero(is_real)
        taken += is_real.size
        hidden = upload(np.where(is_real, 0, -np.inf), np.float32, like.device).to(like.dtype)[:, None, None]
        bias = params.mask(span, like)
        assert bias is not None
        groups.append((upload(tokens, np.int64, like.device), (bias + hidden).contiguous()))
    return groups, upload(places, np.int64, like.device)
