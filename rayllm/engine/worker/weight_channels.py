"""Carries tensors from a trainer to ranks: over NCCL, or between CPUs by ZeroMQ. Every wait has a limit."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Thread
from typing import Any, TypeVar

import numpy as np
import torch
import zmq
from torch import Tensor

from rayllm.engine.worker.collectives import Nccl, as_bytes
from rayllm.errors import EngineError

Result = TypeVar("Result")
POLL_S = 1e-4
ABORT_S = 10
ADVICE = "A broadcast that has failed cannot go on: make a new WeightSender."


class Channel(ABC):
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.is_midway = False

    @contextmanager
    def update(self) -> Iterator[None]:
        """After one that was cut short, the two ends would disagree on which tensor comes next."""
        if self.is_midway:
            raise EngineError(ADVICE)
        self.is_midway = True
        yield
        self.is_midway = False

    def broadcast(self, x: Tensor) -> None:
        """From the trainer. Returns once this end has done its part."""
        try:
            self.transfer(x)
        except TimeoutError:
            raise EngineError(
                f"The broadcast of the weights has stood still for {self.timeout_s:g} s (the sender's timeout_s). "
                f"The trainer or an engine has died, or is not in send() or update_weights(). {ADVICE}"
            ) from None
        except Exception as error:
            raise EngineError(f"The broadcast of the weights has failed, with {error!r}. {ADVICE}") from error

    @abstractmethod
    def transfer(self, x: Tensor) -> None: ...


class SocketChannel(Channel):
    """The trainer's end is told how many ranks will subscribe.

    They do so anew for each update, or one that they missed would lie in their queue and be taken for the next.
    """

    def __init__(self, socket: zmq.SyncSocket, timeout_s: float, subscribers: int = 0) -> None:
        super().__init__(timeout_s)
        self.socket = socket
        self.subscribers = self.absent = subscribers

    @contextmanager
    def update(self) -> Iterator[None]:
        with super().update():
            self.absent = self.subscribers
            if self.socket.type == zmq.SUB:
                self.socket.subscribe(b"")
            yield

    def transfer(self, x: Tensor) -> None:
        while self.absent:
            self.receive()  # a subscription
            self.absent -= 1
        if self.socket.type == zmq.XPUB:
            self.socket.send(as_bytes(x).data)
        else:
            as_bytes(x)[:] = np.frombuffer(self.receive(), np.uint8)

    def receive(self) -> bytes:
        if not self.socket.poll(int(self.timeout_s * 1000)):
            self.socket.close()  # or all that a late trainer sends would pile up in it
            raise TimeoutError
        return self.socket.recv()


@dataclass(frozen=True)
class NcclGroup:
    """A `collectives.Store` that holds the one value which NCCL needs."""

    unique_id: Any
    size: int

    def set(self, key: str, value: Any) -> None:
        """The trainer made the id beforehand, so that it could hand it out."""

    def get(self, key: str) -> Any:
        return self.unique_id


class NcclChannel(Channel):
    """NCCL has no time limit, and CuPy makes only blocking communicators, which are safe to abort between calls."""

    def __init__(self, group: NcclGroup, rank: int, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self.group = group
        self.rank = rank
        self.nccl: Nccl | None = None

    def transfer(self, x: Tensor) -> None:
        self.nccl = self.nccl or call_within(self.timeout_s, lambda: self.connect(x.device))
        self.run(self.nccl, x)

    def connect(self, device: torch.device) -> Nccl:
        """NCCL waits for its peers on the host here and in the first collective. After that only its kernels wait."""
        with torch.cuda.device(device):
            nccl = Nccl(self.group, "weights", self.rank, self.group.size)
            self.run(nccl, torch.zeros(16, dtype=torch.uint8, device=device))
        return nccl

    def run(self, nccl: Nccl, x: Tensor) -> None:
        deadline = time.monotonic() + self.timeout_s
        try:
            nccl.broadcast(x)
            done = torch.cuda.current_stream().record_event()
            while not done.query():
                nccl.communicator.check_async_error()
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(POLL_S)
        except BaseException:
            # Nothing else ends the kernel. That comes first in an abort, whose clean-up may then wait for a peer.
            with suppress(TimeoutError):
                call_within(ABORT_S, nccl.communicator.abort)
            raise


def call_within(timeout_s: float, function: Callable[[], Result]) -> Result:
    """A call that takes longer is left behind, in a thread that does not keep the process alive."""
    result: Future[Result] = Future()

    def call() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    Thread(target=call, name="weight broadcast", daemon=True).start()
    return result.result(timeout_s)
