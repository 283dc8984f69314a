"""The positions of a step at which a token is sampled."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class SamplingMetadata:
    """Each sampling row has one sample for every draft that it checks, and one more."""

    slots: np.ndarray  # of the rows
    drafts: np.ndarray
    proposals: np.ndarray

    @cached_property
    def row(self) -> np.ndarray:
        """Of each sample."""
        return np.repeat(np.arange(len(self.slots)), self.drafts + 1)

    @cached_property
    def first(self) -> np.ndarray:
        """Each row's first sample."""
        return np.cumsum(self.drafts + 1) - self.drafts - 1

    @cached_property
    def later(self) -> np.ndarray:
        """How many samples of its row follow each sample."""
        return (self.first + self.drafts)[self.row] - np.arange(len(self.row))

    @cached_property
    def max_new_tokens(self) -> int:
        """That a row can add to its slot, proposals included."""
        return int(self.drafts.max() + 1 + self.proposals.max())

    def of_row(self, row: int) -> slice:
        return slice(int(self.first[row]), int(self.first[row] + self.drafts[row] + 1))
