"""Where a checkpoint's tensors come from."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor


class Source(ABC):
    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def get(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor | None:
        """The tensor as it is stored, mapped rather than read where the format allows.

        The shape and the dtype are what the caller expects, for a source that makes its tensors up.
        """

    @property
    def nbytes(self) -> int | None:
        """Of all its tensors, if that is known."""
        return None

    def read(self, view: Tensor, out: Tensor) -> None:
        """Copies a view of one of those tensors to contiguous host memory. Many threads call this."""
        out.copy_(view)

    def release(self, names: Iterable[str]) -> None:  # noqa: B027 (most sources hold no memory)
        """Hears that these will not be asked for."""

    def for_dry_run(self) -> "Source | None":
        """A source with the same names, shapes and dtypes, whose use takes nothing from this one."""
        return self

    def close(self) -> None:  # noqa: B027 (most sources hold nothing open)
        pass


class Tensors(Source):
    """A source that has them all at hand, if only as mappings."""

    def __init__(self, tensors: Mapping[str, Tensor] | None = None) -> None:
        self.tensors = dict(tensors or {})

    @property
    def names(self) -> Collection[str]:
        return self.tensors.keys()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def get(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor | None:
        return self.tensors.get(name)
