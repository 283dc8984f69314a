"""Moves tensors between ranks: over NCCL on GPUs, and over ZeroMQ on CPUs."""

from typing import Any, Protocol

import numpy as np
import torch
import zmq
from torch import Tensor

from rayllm.engine.ops.distributed.custom_all_reduce import CustomAllReduce
from rayllm.engine.ops.distributed.ordered_sum import ordered_sum
from rayllm.errors import SetupError
from rayllm.sockets import connect, listen, new_socket

GATHERED_BYTES = 256 << 10  # a longer message is summed in slices, which takes two rounds but moves less


class Store(Protocol):
    """Values that all ranks share, and nobody else can read."""

    def set(self, key: str, value: Any) -> None: ...

    def get(self, key: str) -> Any:
        """Waits until some rank has set it."""


class Transport(Protocol):
    """Every tensor is contiguous."""

    rank: int
    size: int

    def add(self, x: Tensor) -> None:
        """Sums over the ranks in place, in any order."""

    def gather(self, x: Tensor) -> Tensor:
        """Gives [size, *x.shape]."""

    def all_to_all(self, x: Tensor) -> Tensor:
        """Sends x[r] to rank r, and gives what each sent here."""

    def broadcast(self, x: Tensor) -> None:
        """From rank 0."""

    def send(self, x: Tensor, rank: int) -> None: ...

    def receive(self, x: Tensor, rank: int) -> None: ...


class TensorGroup:
    """A `layers.ranks.Group` whose sums do not depend on the length of the message."""

    def __init__(self, transport: Transport, custom: CustomAllReduce | None = None) -> None:
        self.transport = transport
        self.custom = custom
        self.rank = transport.rank
        self.size = transport.size
        self.broadcast = transport.broadcast

    def all_reduce(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        if self.custom and self.custom.takes(x):
            return self.custom(x)
        if self.size == 2:  # two numbers have one sum
            self.transport.add(x)
            return x
        if x.nbytes <= GATHERED_BYTES or x.numel() % (8 * self.size):
            return ordered_sum(self.transport.gather(x))
        return self.transport.gather(ordered_sum(self.transport.all_to_all(x.view(self.size, -1)))).view_as(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self.transport.gather(x).movedim(0, -2).flatten(-2)


class SocketMesh:
    """A connection each way between each pair of ranks. gloo would take any peer that finds its port."""

    def __init__(self, store: Store, name: str, rank: int, size: int, host: str) -> None:
        self.rank = rank
        self.size = size
        self.others = [other for other in range(size) if other != rank]
        self.incoming = {other: new_socket(zmq.PULL) for other in self.others}
        self.outgoing = {other: new_socket(zmq.PUSH) for other in self.others}
        store.set(f"{name}/{rank}", {other: listen(socket, host) for other, socket in self.incoming.items()})
        for other, socket in self.outgoing.items():
            connect(socket, store.get(f"{name}/{other}")[rank])

    def add(self, x: Tensor) -> None:
        torch.sum(self.gather(x), 0, out=x)

    def gather(self, x: Tensor) -> Tensor:
        return self.all_to_all(x.expand(self.size, *x.shape))

    def all_to_all(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        for other in self.others:
            self.send(x[other], other)
        out[self.rank] = x[self.rank]
        for other in self.others:
            self.receive(out[other], other)
        return out

    def broadcast(self, x: Tensor) -> None:
        if self.rank:
            self.receive(x, 0)
        for other in () if self.rank else self.others:
            self.send(x, other)

    def send(self, x: Tensor, rank: int) -> None:
        self.outgoing[rank].send(as_bytes(x).data)

    def receive(self, x: Tensor, rank: int) -> None:
        as_bytes(x)[:] = np.frombuffer(self.incoming[rank].recv(), np.uint8)


def as_bytes(x: Tensor) -> np.ndarray:
    return x.view(-1).view(torch.uint8).numpy()


class Nccl:
    """Every call goes on torch's current stream, so a CUDA graph captures it.

    NCCL's sockets accept only peers that know the random number in the unique id.
    """

    def __init__(self, store: Store, name: str, rank: int, size: int) -> None:
        self.nccl = nccl = load_nccl()
        if rank == 0:
            store.set(name, nccl.get_unique_id())
        self.communicator = nccl.NcclCommunicator(size, store.get(name), rank)
        self.rank = rank
        self.size = size

    def add(self, x: Tensor) -> None:
        kind = getattr(self.nccl, "NCCL_" + str(x.dtype).removeprefix("torch.").upper())
        self.communicator.allReduce(x.data_ptr(), x.data_ptr(), x.numel(), kind, self.nccl.NCCL_SUM, stream())

    def gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        self.communicator.allGather(x.data_ptr(), out.data_ptr(), x.nbytes, self.nccl.NCCL_UINT8, stream())
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self.nccl.groupStart()
        for rank in range(self.size):
            self.send(x[rank], rank)
            self.receive(out[rank], rank)
        self.nccl.groupEnd()
        return out

    def broadcast(self, x: Tensor) -> None:
        self.communicator.broadcast(x.data_ptr(), x.data_ptr(), x.nbytes, self.nccl.NCCL_UINT8, 0, stream())

    def send(self, x: Tensor, rank: int) -> None:
        self.communicator.send(x.data_ptr(), x.nbytes, self.nccl.NCCL_UINT8, rank, stream())

    def receive(self, x: Tensor, rank: int) -> None:
        self.communicator.recv(x.data_ptr(), x.nbytes, self.nccl.NCCL_UINT8, rank, stream())


def stream() -> int:
    return torch.cuda.current_stream().cuda_stream


def load_nccl() -> Any:
    try:
        from cupy.cuda import nccl

        nccl.get_version()
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise SetupError(
            f"Several ranks on GPUs need NCCL through CuPy, which did not load ({error}). "
            f"Install both with: pip install 'rayllm[cuda{major}]' nvidia-nccl-cu{major}"
        ) from error
    return nccl
