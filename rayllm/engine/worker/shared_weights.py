"""A trainer's named tensors, and how ranks in other processes get them by sharing memory."""

import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rayllm.engine.weights.source import Source, Tensors
from rayllm.engine.worker.collectives import as_bytes
from rayllm.errors import SetupError

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
DEVICE_ARGUMENT = 6  # of `rebuild_cuda_tensor`


def by_name(weights: NamedTensors) -> dict[str, Tensor]:
    advice = "The weights must be a folder, or pairs of a name in the checkpoint and a tensor"
    try:
        tensors = dict(weights)
    except (TypeError, ValueError) as error:
        raise SetupError(f"{advice} ({error}).") from None
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor)):
            raise SetupError(f"{advice}, and {name!r:.100} has a {type(tensor).__name__}.")
    if not tensors:
        raise SetupError(f"{advice}, and there are none. An iterator gives its tensors only once.")
    return {name: tensor.detach() for name, tensor in tensors.items()}


def wait_for_writers(tensors: Iterable[Tensor]) -> None:
    """The optimizer's last step may still run, on any stream."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


class HostTensor(NamedTuple):
    """Ray's object store hands an array to the processes of a node without a copy."""

    octets: np.ndarray
    dtype: torch.dtype
    shape: torch.Size

    def open(self, rank: int) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # that it is read-only
            return torch.from_numpy(self.octets).view(self.dtype).view(self.shape)


class IpcTensor(NamedTuple):
    gpu: str  # its UUID, since each process numbers the GPUs in its own way
    handles: list[tuple[Any, ...]]  # one for each rank: torch counts on a handle being opened exactly once

    def open(self, rank: int) -> Tensor:
        visible = [uuid_of(index) for index in range(torch.cuda.device_count())]
        if self.gpu not in visible:
            raise SetupError(f"The shared weights are on the GPU {self.gpu}, which a rank cannot see. Broadcast them.")
        arguments = list(self.handles[rank])
        arguments[DEVICE_ARGUMENT] = visible.index(self.gpu)
        return rebuild_cuda_tensor(*arguments)


@cache
def uuid_of(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


class SharedWeights:
    """Tensors for one update of an engine in other processes, which has so many ranks. It can be pickled.

    Those on a GPU are shared by CUDA IPC, so leave them unchanged until the update has returned.
    """

    def __init__(self, weights: NamedTensors, ranks: int = 1) -> None:
        tensors = by_name(weights)
        wait_for_writers(tensors.values())
        self.ranks = ranks
        self.tensors = {name: self.share(tensor) for name, tensor in tensors.items()}

    def share(self, tensor: Tensor) -> HostTensor | IpcTensor:
        if tensor.is_cuda:
            return IpcTensor(uuid_of(tensor.device.index), [reduce_tensor(tensor)[1] for _ in range(self.ranks)])
        return HostTensor(as_bytes(tensor.contiguous()), tensor.dtype, tensor.shape)

    def open(self, rank: int, ranks: int, device: torch.device) -> Source:
        if ranks != self.ranks:
            raise SetupError(f"The weights were shared with ranks={self.ranks}, and the engine has {ranks}.")
        return Tensors({name: tensor.open(rank) for name, tensor in self.tensors.items()})
