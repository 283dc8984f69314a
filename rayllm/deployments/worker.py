"""The actor that holds a model and runs its step loop. No work of Serve's shares its interpreter."""

import gc

import ray
import zmq
from msgspec import msgpack

from rayllm.config import EngineConfig
from rayllm.deployments.messages import Command, Report
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.generation.grammar import Vocabulary
from rayllm.engine.loop import Loop

HEARTBEAT_MS = 1000


class WorkerActor:
    def load(self, model: str, settings: EngineConfig, threads: int | None) -> None:
        # The replica imports this module too, and has no use for torch.
        import torch

        from rayllm.engine.worker.worker import Worker

        torch.set_num_threads(threads or max(1, int(node_cpus()) // 2))
        checkpoint = open_checkpoint(model, settings)
        self.loop = Loop(Worker(checkpoint, settings, Vocabulary(checkpoint, settings)), settings)
        gc.freeze()  # a full collection over torch's objects would take as long as many steps

    def run(self, address: str) -> None:
        """Steps for ever. The replica learns of an error, or of this actor's death, by this call's end."""
        loop = self.loop
        socket: zmq.SyncSocket = zmq.Context.instance().socket(zmq.PAIR)
        socket.hwm = 0
        socket.connect(address)
        decode, encode = msgpack.Decoder(Command).decode, msgpack.Encoder().encode
        while True:
            socket.send(encode(Report(loop.step(), loop.stats())))
            wait_ms = 0 if loop.busy else HEARTBEAT_MS
            while socket.poll(wait_ms):
                command = decode(socket.recv())
                if isinstance(command, int):
                    loop.abort(command)
                else:
                    loop.add(command)
                wait_ms = 0


def node_cpus() -> float:
    """As Ray counts them, which is within a container's limit."""
    node_id = ray.get_runtime_context().get_node_id()
    return next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == node_id)
