"""How a trainer's tensors reach the ranks of an engine: by sharing memory, or by a broadcast."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import zmq
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rayllm.engine.weights.source import Source, Tensors
from rayllm.engine.worker.collectives import Nccl, as_bytes, load_nccl
from rayllm.errors import SetupError
from rayllm.sockets import Address, connect, listen, new_socket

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


class Channel(Protocol):
    def broadcast(self, x: Tensor) -> None:
        """From the trainer."""


@dataclass(frozen=True)
class NcclGroup:
    """A `collectives.Store` that holds the one value which NCCL needs."""

    unique_id: Any
    size: int

    def set(self, key: str, value: Any) -> None:
        """The trainer made the id beforehand, so that it could hand it out."""

    def get(self, key: str) -> Any:
        return self.unique_id


class SocketChannel:
    """For CPUs."""

    def __init__(self, socket: zmq.SyncSocket) -> None:
        self.socket = socket

    def broadcast(self, x: Tensor) -> None:
        if self.socket.type == zmq.XPUB:
            self.socket.send(as_bytes(x).data)
        else:
            as_bytes(x)[:] = np.frombuffer(self.socket.recv(), np.uint8)


@cache
def join(group: NcclGroup | Address, rank: int) -> Channel:
    """Once for all the updates of one sender."""
    if isinstance(group, NcclGroup):
        return Nccl(group, "weights", rank, group.size)
    socket = new_socket(zmq.SUB)
    socket.subscribe(b"")
    connect(socket, group)
    return SocketChannel(socket)


class TensorSpec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class WeightBroadcast:
    """What an engine must know to receive a `WeightSender`'s tensors. It is small, and serves for every update."""

    specs: dict[str, TensorSpec]  # in the order in which they come
    group: NcclGroup | Address
    receivers: range  # this engine's, among all

    def open(self, rank: int, ranks: int, device: torch.device) -> Source:
        if ranks != len(self.receivers):
            raise SetupError(f"The weights are sent to ranks={len(self.receivers)}, and the engine has {ranks}.")
        if isinstance(self.group, NcclGroup) != (device.type == "cuda"):
            raise SetupError("A broadcast goes from a GPU to GPUs, or from a CPU to CPUs. Use SharedWeights.")
        return Received(self.specs, join(self.group, 1 + self.receivers[rank]), device)


class WeightSender:
    """A trainer's end of a broadcast to so many engines, each of so many ranks: over NCCL, or between CPUs by ZeroMQ.

    `host` is the address at which engines on CPUs reach this process.
    """

    def __init__(self, weights: NamedTensors, ranks: int = 1, engines: int = 1, host: str = "127.0.0.1") -> None:
        tensors = by_name(weights)
        # The engine builds layer after layer, so in this order it has to hold only one.
        self.tensors = dict(sorted(tensors.items(), key=lambda item: [*map(int, re.findall(r"\.(\d+)\.", item[0]))]))
        self.specs = {name: TensorSpec(tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()}
        self.device = next(iter(tensors.values())).device
        self.ranks, self.engines = ranks, engines
        self.channel: Channel | None = None
        self.group: NcclGroup | Address
        if self.device.type == "cuda":
            self.group = NcclGroup(load_nccl().get_unique_id(), 1 + engines * ranks)
        else:
            self.socket = new_socket(zmq.XPUB)
            self.socket.set(zmq.XPUB_VERBOSE, 1)
            self.group = listen(self.socket, host)

    def broadcast_for(self, engine: int = 0) -> WeightBroadcast:
        """The argument of that engine's `update_weights`."""
        first = range(self.engines)[engine] * self.ranks
        return WeightBroadcast(self.specs, self.group, range(first, first + self.ranks))

    def send(self, weights: Mapping[str, Tensor] | None = None) -> None:
        """Call this while every engine is in `update_weights`.

        It sends the tensors that it was made with, as they are now; or else these, which it looks up one at a time.
        """
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            self.channel = self.channel or self.connect()
            wait_for_writers(self.tensors.values())
            for name, spec in self.specs.items():
                tensor = (self.tensors if weights is None else weights)[name].detach()
                if tensor.shape != spec.shape:
                    raise SetupError(f"{name} is {list(tensor.shape)}, and was announced as {list(spec.shape)}.")
                self.channel.broadcast(tensor.to(self.device, spec.dtype).contiguous())
            wait_for_writers(self.tensors.values())

    def connect(self) -> Channel:
        if isinstance(self.group, NcclGroup):
            return join(self.group, 0)
        for _ in range(self.engines * self.ranks):
            self.socket.recv()  # its subscription
        return SocketChannel(self.socket)


class Received(Source):
    """Receives no further than it is asked to."""

    def __init__(self, specs: dict[str, TensorSpec], channel: Channel, device: torch.device) -> None:
        self.specs = specs
        self.device = device
        self.held: dict[str, Tensor] = {}
        self.wanted = set(specs)
        self.incoming = receive(specs, channel, device)

    @property
    def names(self) -> Collection[str]:
        return self.specs.keys()

    def get(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor | None:
        while name in self.wanted and name not in self.held:
            arrived, tensor = next(self.incoming)
            if arrived in self.wanted:
                self.held[arrived] = tensor
        return self.held.get(name)

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self.wanted.discard(name)
            self.held.pop(name, None)

    def for_dry_run(self) -> Source | None:
        """Ones can stand in for any weights but quantized ones, whose values decide their format."""
        if not all(spec.dtype.is_floating_point and spec.dtype.itemsize > 1 for spec in self.specs.values()):
            return None
        ones = {dtype: torch.ones((), dtype=dtype, device=self.device) for _, dtype in set(self.specs.values())}
        return Tensors({name: ones[spec.dtype].expand(spec.shape) for name, spec in self.specs.items()})

    def close(self) -> None:
        """The sender and the other ranks wait until this one has taken everything."""
        self.held.clear()
        for _ in self.incoming:
            pass


def receive(specs: dict[str, TensorSpec], channel: Channel, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    for name, spec in specs.items():
        channel.broadcast(tensor := torch.empty(spec.shape, dtype=spec.dtype, device=device))
        yield name, tensor
