"""A worker's place among those that share one model."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Group(Protocol):
    """The ranks that split each layer between them."""

    rank: int
    size: int

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's x. It may overwrite x."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, joined along the last dimension in rank order."""

    def broadcast(self, x: Tensor) -> None:
        """Overwrites x with rank 0's."""


class Alone:
    """A group of one."""

    rank = 0
    size = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> None:
        pass


ALONE = Alone()


@dataclass(frozen=True)
class Ranks:
    tensor: Group = ALONE
    stage: int = 0
    stages: int = 1

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1
