"""A worker's place among those that share one model."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from rayllm.engine.ops.distributed.custom_all_reduce import CustomAllReduce
from rayllm.engine.ops.elementwise.norm import Norm, normalize


class Group(Protocol):
    """The ranks that split each layer between them."""

    rank: int
    size: int
    custom: CustomAllReduce | None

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
    custom: CustomAllReduce | None = None

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> None:
        pass


ALONE = Alone()


class Partial(NamedTuple):
    """This rank's term of a sum over a group. The sum waits, so that a norm which follows can take it in its launch."""

    term: Tensor
    group: Group = ALONE

    def sum(self) -> Tensor:
        """Call this or `normalize` once: they may overwrite the term."""
        return self.group.all_reduce(self.term)

    def normalize(self, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if (custom := self.group.custom) and custom.takes(self.term):
            return normalize(self.term, norm, residual, summed_by=custom)
        return normalize(self.sum(), norm, residual)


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
