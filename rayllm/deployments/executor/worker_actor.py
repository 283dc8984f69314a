"""The actor that holds one rank of a model. No work of Serve's shares its interpreter."""

import gc
import os
import socket
import sys
import traceback
from typing import TYPE_CHECKING, Any

import ray
import zmq
from msgspec import msgpack

from rayllm.config import EngineConfig
from rayllm.deployments.executor.distributed import DistributedExecutor, follow
from rayllm.deployments.messages import Command, Report
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.core import EngineCore
from rayllm.engine.inputs.vocabulary import Vocabulary
from rayllm.engine.step import Adapter

if TYPE_CHECKING:
    from rayllm.engine.worker.peers import Peers

HEARTBEAT_MS = 1000


class WorkerActor:
    """One call steps for ever, so it has threads for the others.

    torch is imported within the methods: the replica imports this module too, and has no use for it.
    """

    def __init__(self, index: int, threads: int | None, ranks_sharing_cpus: int, shares_gpu: bool) -> None:
        if shares_gpu:  # NCCL refuses two ranks on one GPU, unless it takes them to be on two hosts
            os.environ["NCCL_HOSTID"] = f"rayllm-{os.getpid()}-{index}"
        import torch

        torch.set_num_threads(threads or max(1, int(node_cpus()) // 2 // ranks_sharing_cpus))
        self.index = index
        self.host = ray.util.get_node_ip_address()

    def open_store(self) -> tuple[str, int]:
        """Starts the store through which the ranks find one another, on this node's address alone."""
        from torch.distributed import TCPStore

        listener = socket.create_server((self.host, 0), family=socket.getaddrinfo(self.host, 0)[0][0])
        port = listener.getsockname()[1]
        self.store = TCPStore(
            self.host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return self.host, port

    def load(self, model: str, settings: EngineConfig, store_address: tuple[str, int] | None) -> None:
        from rayllm.engine.worker.worker import Worker

        checkpoint = open_checkpoint(model, settings)
        self.settings = settings
        self.worker = Worker(checkpoint, settings, Vocabulary(checkpoint, settings), self.meet(store_address))
        gc.freeze()  # a full collection over torch's objects would take as long as many steps

    def meet(self, store_address: tuple[str, int] | None) -> "Peers":
        from torch.distributed import TCPStore

        from rayllm.engine.worker.collectives import PATIENCE
        from rayllm.engine.worker.peers import SOLO, meet_peers

        if store_address is None:
            return SOLO
        return meet_peers(TCPStore(*store_address, timeout=PATIENCE), self.index, self.host, self.settings)

    def follow(self) -> None:
        follow(self.worker)

    def drive(self, followers: list[Any]) -> None:
        self.core = EngineCore(
            DistributedExecutor(self.worker, followers, self.host) if followers else self.worker, self.settings
        )

    def serve(self, address: str) -> None:
        """Steps for ever. The replica learns of an error, or of this actor's death, by this call's end."""
        replica: zmq.SyncSocket = zmq.Context.instance().socket(zmq.PAIR)
        replica.hwm = 0
        replica.connect(address)
        decode = msgpack.Decoder(Command).decode
        encode = msgpack.Encoder().encode
        commands: list[Command] = []
        while True:
            replica.send(encode(self.advance(commands)))
            commands = []
            while replica.poll(0 if commands or self.core.busy else HEARTBEAT_MS):
                commands.append(decode(replica.recv()))

    def advance(self, commands: list[Command]) -> Report:
        for command in commands:
            if isinstance(command, int):
                self.core.abort(command)
            else:
                self.core.add(command)
        return Report(self.core.step(), self.core.stats())

    def load_adapter(self, adapter: Adapter) -> None:
        self.worker.load_adapter(adapter)

    def drop_adapter(self, digest: str) -> None:
        self.worker.drop_adapter(digest)

    def stacks(self) -> str:
        """Of the threads that are in rayllm's code."""
        stacks = ("".join(traceback.format_stack(frame)) for frame in sys._current_frames().values())
        return "\n".join(stack for stack in stacks if __file__ in stack and "format_stack" not in stack)


def node_cpus() -> float:
    """As Ray counts them, which is within a container's limit."""
    node_id = ray.get_runtime_context().get_node_id()
    return next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == node_id)
