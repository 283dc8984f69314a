"""Broadcasts a trainer's tensors to the ranks of its engines."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
import zmq
from torch import Tensor

from rayllm.engine.weights.source import Source, Tensors
from rayllm.engine.worker.collectives import load_nccl
from rayllm.engine.worker.shared_weights import NamedTensors, by_name, wait_for_writers
from rayllm.engine.worker.weight_channels import Channel, NcclChannel, NcclGroup, SocketChannel
from rayllm.errors import SetupError, some_of
from rayllm.sockets import Address, connect, listen, new_socket

MAX_TIMEOUT_S = 86400


@cache
def join(group: NcclGroup | Address, rank: int, timeout_s: float) -> Channel:
    """Once for all the updates of one sender."""
    if isinstance(group, NcclGroup):
        load_nccl()  # if it is missing, say so before a broadcast fails
        return NcclChannel(group, rank, timeout_s)
    socket = new_socket(zmq.SUB)
    connect(socket, group)
    return SocketChannel(socket, timeout_s)


class TensorSpec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class WeightBroadcast:
    """What an engine must know to receive a `WeightSender`'s tensors. It is small, and serves for every update."""

    specs: dict[str, TensorSpec]  # in the order in which they come
    group: NcclGroup | Address
    receivers: range  # this engine's, among all
    timeout_s: float

    def open(self, rank: int, ranks: int, device: torch.device) -> Source:
        if ranks != len(self.receivers):
            raise SetupError(f"The weights are sent to ranks={len(self.receivers)}, and the engine has {ranks}.")
        if isinstance(self.group, NcclGroup) != (device.type == "cuda"):
            raise SetupError("A broadcast goes from a GPU to GPUs, or from a CPU to CPUs. Use SharedWeights.")
        return Received(self.specs, join(self.group, 1 + self.receivers[rank], self.timeout_s), device)


class WeightSender:
    """A trainer's end of a broadcast to so many engines, each of so many ranks: over NCCL, or between CPUs by ZeroMQ.

    It keeps only the names, shapes and dtypes of `weights`: a tensor would go stale when its model is moved. `host` is
    the address at which engines on CPUs reach this process. Either end waits up to `timeout_s` for the other.
    """

    def __init__(
        self, weights: NamedTensors, ranks: int = 1, engines: int = 1, host: str = "127.0.0.1", timeout_s: float = 300
    ) -> None:
        if not (isinstance(timeout_s, int | float) and 0 < timeout_s <= MAX_TIMEOUT_S):
            raise SetupError(f"timeout_s must be above 0 and at most {MAX_TIMEOUT_S}, and is {timeout_s!r}.")
        tensors = by_name(weights)
        # The engine builds layer after layer, so in this order it has to hold only one.
        names = sorted(tensors, key=lambda name: [*map(int, re.findall(r"\.(\d+)\.", name))])
        self.specs = {name: TensorSpec(tensors[name].shape, tensors[name].dtype) for name in names}
        self.device = next(iter(tensors.values())).device
        self.ranks, self.engines = ranks, engines
        self.channel: Channel
        self.group: NcclGroup | Address
        if self.device.type == "cuda":
            self.group = NcclGroup(load_nccl().get_unique_id(), 1 + engines * ranks)
            self.channel = join(self.group, 0, timeout_s)
        else:
            socket = new_socket(zmq.XPUB)
            socket.set(zmq.XPUB_VERBOSE, 1)
            self.group = listen(socket, host)
            self.channel = SocketChannel(socket, timeout_s, subscribers=engines * ranks)

    def broadcast_for(self, engine: int = 0) -> WeightBroadcast:
        """The argument of that engine's `update_weights`."""
        first = range(self.engines)[engine] * self.ranks
        return WeightBroadcast(self.specs, self.group, range(first, first + self.ranks), self.channel.timeout_s)

    def send(self, weights: NamedTensors) -> None:
        """Call this while every engine is in `update_weights`. A mapping's tensors are looked up one at a time."""
        tensors = weights if isinstance(weights, Mapping) else by_name(weights)
        if missing := sorted(self.specs.keys() - set(tensors)):
            raise SetupError(f"The weights lack tensors that were announced: {some_of(missing)}.")
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1), self.channel.update():
            for name, spec in self.specs.items():
                tensor = tensors[name].detach()
                wait_for_writers([tensor])
                if tensor.shape != spec.shape:
                    raise SetupError(f"{name} is {list(tensor.shape)}, and was announced as {list(spec.shape)}.")
                self.channel.broadcast(tensor.to(self.device, spec.dtype).contiguous())


class Received(Source):
    """Receives no further than it is asked to."""

    def __init__(self, specs: dict[str, TensorSpec], channel: Channel, device: torch.device) -> None:
        self.specs = specs
        self.device = device
        self.wanted = set(specs)
        self.incoming = receive(specs, channel, device)
        self.held = dict(islice(self.incoming, 1))  # at once, so that a trainer that does not come changes nothing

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
    with channel.update():
        for name, spec in specs.items():
            channel.broadcast(tensor := torch.empty(spec.shape, dtype=spec.dtype, device=device))
            yield name, tensor
