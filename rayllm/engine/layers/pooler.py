"""From the hidden states of a prompt to one vector."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.layers.linear import Linear
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.ops.elementwise.norm import Norm, normalize


@dataclass(frozen=True)
class Bags:
    """The tokens of a step that one mode of pooling reads, sequence after sequence."""

    tokens: np.ndarray
    starts: np.ndarray
    weights: np.ndarray | None  # of a sum; None for the maximum

    @classmethod
    def of(cls, mode: str, firsts: np.ndarray, ends: np.ndarray, skipped: np.ndarray) -> "Bags":
        """Takes each sequence's first token and end in the step, and how many of its first tokens are not pooled."""
        begins = ends - 1 if mode == "lasttoken" else firsts + skipped
        counts = np.ones_like(ends) if mode == "cls" else ends - begins
        starts = counts.cumsum() - counts
        tokens = np.arange(counts.sum()) + np.repeat(begins - starts, counts)
        if mode == "max":
            return cls(tokens, starts, None)
        weights = tokens - np.repeat(firsts, counts) + 1.0 if mode == "weightedmean" else np.ones(len(tokens))
        totals = np.add.reduceat(weights, starts) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)
        return cls(tokens, starts, weights / np.repeat(totals, counts))

    def reduce(self, hidden: Tensor) -> Tensor:
        """Takes the rows of its tokens. A bag is summed in order, so it does not depend on the others."""
        device = hidden.device
        indices, starts = torch.arange(len(hidden), device=device), upload(self.starts, np.int64, device)
        if self.weights is None:
            return F.embedding_bag(indices, hidden.float(), starts, mode="max")
        weights = upload(self.weights, np.float32, device)
        return F.embedding_bag(indices, hidden.float(), starts, mode="sum", per_sample_weights=weights)


@dataclass(frozen=True)
class PoolerLayer:
    linear: Linear
    activation: Callable[[Tensor], Tensor]
    norm: Norm | None = None

    def __call__(self, x: Tensor) -> Tensor:
        x = self.activation(self.linear(x, None))
        return normalize(x, self.norm) if self.norm else x


@dataclass(frozen=True)
class Pooler:
    layers: list[PoolerLayer]
    # A classifier's last layer runs on the host in float32, since scores in 16 bits would often tie.
    classifier: tuple[np.ndarray, np.ndarray] | None

    def __call__(self, hidden: Tensor, bags: list[Bags]) -> Tensor:
        """Takes the rows of all the bags' tokens. Gives float32 [sequences, size]."""
        parts = hidden.split_with_sizes([len(own.tokens) for own in bags])
        x = torch.cat([own.reduce(part) for own, part in zip(bags, parts, strict=True)], dim=1)
        for layer in self.layers:
            x = layer(x.to(hidden.dtype))
        return x.float()

    def finish(self, vector: np.ndarray) -> bytes:
        if self.classifier:
            weight, bias = self.classifier
            vector = np.einsum("ij,j->i", weight, vector) + bias
        return vector.tobytes()
