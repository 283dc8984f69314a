"""Broadcasts a trainer's tensors to the ranks of its engines."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import zmq
from torch import Tensor

from rayllm.engine.weights.source import Source, Tensors
from rayllm.engine.worker.collectives import Nccl, as_bytes, load_nccl
from rayllm.engine.worker.shared_weights import NamedTensors, by_name, wait_for_writers
from rayllm.errors import SetupError
from rayllm.sockets import Address, connect, listen, new_socket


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
