"""Where a checkpoint's tensors come from."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from torch import Tensor


class Source(ABC):
    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def get(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        """The tensor as it is stored, mapped rather than read where the format allows.

        `shape` is what the caller expects, for a source that makes its tensors up.
        """

    def read(self, view: Tensor, out: Tensor) -> None:
        """Copies a view of one of those tensors to contiguous host memory. Many threads call this."""
        out.copy_(view)

    def close(self) -> None:  # noqa: B027 (most sources hold nothing open)
        pass
