"""The actor that holds one rank of a model. No work of Serve's shares its interpreter."""

import gc
import os
import sys
import threading
import traceback
from typing import Any

import ray
import zmq
from msgspec import msgpack

from rayllm.config import EngineConfig
from rayllm.deployments.executor.calls import CallQueue
from rayllm.deployments.executor.distributed import DistributedExecutor, follow_driver
from rayllm.deployments.messages import Command, EngineCoreOutputs
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.control import EngineStatus
from rayllm.engine.core import EngineCore
from rayllm.engine.inputs.vocabulary import Vocabulary
from rayllm.engine.progress import ProgressBar
from rayllm.engine.step import Adapter, MediaItem
from rayllm.errors import EngineError, SetupError
from rayllm.sockets import Address, listen, new_socket


class ActorStore:
    """A `collectives.Store` in the driver's actor. It opens no port: Ray's calls carry the values."""

    def __init__(self, driver: Any) -> None:
        self.driver = driver

    def set(self, key: str, value: Any) -> None:
        ray.get(self.driver.store_set.remote(key, value))

    def get(self, key: str) -> Any:
        return ray.get(self.driver.store_get.remote(key))


class WorkerActor:
    """`WorkerGroup.start` calls the methods down to `run` in their order. That never returns, so there are threads.

    torch is imported within the methods: the replica imports this module too, and has no use for it.
    """

    def __init__(self, index: int, settings: EngineConfig) -> None:
        self.index = index
        self.settings = settings
        self.host = ray.util.get_node_ip_address()
        self.node_id = ray.get_runtime_context().get_node_id()
        self.gpu_ids = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        self.device_index: int | None = None
        self.store: dict[str, Any] = {}
        self.store_changed = threading.Condition()
        self.calls = CallQueue()

    def locate(self) -> tuple[str, list[str]]:
        return self.node_id, self.gpu_ids

    def init_device(self, threads: int | None, gpus_of_ranks: list[str]) -> None:
        """Takes the GPU of each of the replica's ranks on this node. NCCL tests peer access only to visible GPUs."""
        if self.gpu_ids:
            visible = list(dict.fromkeys(gpus_of_ranks))
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
            self.device_index = visible.index(self.gpu_ids[0])
            if len(visible) < len(gpus_of_ranks):  # NCCL refuses ranks on one GPU, unless they seem to be on two hosts
                os.environ["NCCL_HOSTID"] = f"rayllm-{os.getpid()}-{self.index}"
        import torch

        torch.set_num_threads(threads or max(1, int(self.node_cpus()) // 2 // self.settings.tensor_parallel_size))

    def init_distributed(self, driver: Any) -> None:
        from rayllm.engine.worker.peers import SOLO, meet_peers

        self.use_device()
        alone = self.settings.ranks == 1
        self.peers = SOLO if alone else meet_peers(ActorStore(driver), self.index, self.host, self.settings)

    def load_model(self, model: str) -> None:
        from rayllm.engine.worker.worker import Worker

        self.use_device()
        checkpoint = open_checkpoint(model, self.settings)
        vocabulary = Vocabulary(checkpoint, self.settings)
        self.worker = Worker(checkpoint, self.settings, vocabulary, self.peers)
        if self.peers.is_driver:
            vocabulary.build_ahead()

    def start_core(self, followers: list[Any]) -> tuple[Address, Address]:
        """For the driver. Gives the addresses of its commands and of its outputs."""
        self.core = self.make_core(followers)
        self.commands, self.outputs = new_socket(zmq.PULL), new_socket(zmq.PUSH)
        return listen(self.commands, self.host), listen(self.outputs, self.host)

    def run(self, is_driver: bool) -> None:
        """Steps for ever. The client learns of an error, or of this actor's death, by this call's end."""
        self.use_device()
        gc.freeze()  # a full collection over torch's objects would take as long as many steps
        if is_driver:
            self.run_core()
        else:
            follow_driver(self.worker, self.calls)

    def make_core(self, followers: list[Any]) -> EngineCore:
        executor = DistributedExecutor(self.worker, followers, self.host) if followers else self.worker
        return EngineCore(executor, self.settings)

    def run_core(self) -> None:
        """Every message gets outputs in reply, an empty one too, which shows the client that the engine lives."""
        decode, encode = msgpack.Decoder(list[Command]).decode, msgpack.Encoder().encode
        while True:
            if not self.core.busy:
                self.commands.poll()
            while self.commands.poll(0):
                for command in decode(self.commands.recv()):
                    self.apply(command)
            self.outputs.send(encode(EngineCoreOutputs(self.core.step(), self.core.stats())))

    def apply(self, command: Command) -> None:
        if command is None:
            self.calls.run_next(self.control_core)
        elif isinstance(command, int):
            self.core.abort(command)
        else:
            command.params.logits_processors = self.store.pop(logits_processors_key(command.id), None)
            self.core.add(command)

    def call(self, method: str, *arguments: Any) -> Any:
        """On the driver, a method of `CoreControl`. On another rank, one of `WorkerControl`."""
        return self.calls.call(method, *arguments)

    def control_core(self, method: str, *arguments: Any) -> tuple[EngineStatus, Exception | None]:
        """The client needs the status after a failure too."""
        try:
            self.core.control(method, *arguments)
        except SetupError as error:
            return self.core.status, error
        except Exception as error:
            traceback.print_exc()
            return self.core.status, EngineError(f"{method} failed: {error!r}")
        return self.core.status, None

    def use_device(self) -> None:
        """CUDA's current device belongs to a thread, and Ray runs each call in any of several."""
        if self.device_index is not None:
            import torch

            if torch.cuda.is_available():  # else `choose_device` says what is wrong
                torch.cuda.set_device(self.device_index)

    def node_cpus(self) -> float:
        """As Ray counts them, which is within a container's limit."""
        return next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == self.node_id)

    def store_set(self, key: str, value: Any) -> None:
        with self.store_changed:
            self.store[key] = value
            self.store_changed.notify_all()

    def store_get(self, key: str) -> Any:
        with self.store_changed:
            self.store_changed.wait_for(lambda: key in self.store)
            return self.store[key]

    def load_adapter(self, adapter: Adapter) -> None:
        self.use_device()
        self.worker.load_adapter(adapter)

    def load_image(self, item: MediaItem) -> None:
        self.worker.load_image(item)

    def drop_adapter(self, digest: str) -> None:
        self.worker.drop_adapter(digest)

    def progress(self) -> int:
        return ProgressBar.num_updates

    def stacks(self) -> str:
        """Of the threads that are in a call of Ray's, less those that only answer a question."""
        stacks = ("".join(traceback.format_stack(frame)) for frame in sys._current_frames().values())
        calls = [stack for stack in stacks if "in actor_method_executor" in stack]
        return "\n".join(stack for stack in calls if "in stacks" not in stack and "in store_get" not in stack)


def logits_processors_key(sequence_id: int) -> str:
    return f"logits processors/{sequence_id}"
