"""The ranks that share one model, and how they find one another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from rayllm.config import EngineConfig
from rayllm.engine.layers.ranks import ALONE, Ranks
from rayllm.engine.worker.collectives import Nccl, SocketMesh, Store, TensorGroup, Transport
from rayllm.engine.worker.device import choose_device
from rayllm.engine.worker.peer_memory import open_custom_all_reduce
from rayllm.errors import SetupError


@dataclass(frozen=True)
class Peers:
    """Rank `index` is number index % tensor_parallel_size of stage index // tensor_parallel_size."""

    ranks: Ranks
    pipe: Transport | None = None
    store: Any = None  # a `Store`, if there are several ranks
    index: int = 0
    count: int = 1
    loading_at_once: int = 1

    @property
    def is_driver(self) -> bool:
        """The driver schedules and samples. It is in the last stage, where the logits are."""
        return self.ranks.is_last_stage and self.ranks.tensor.rank == 0

    def least(self, name: str, value: int) -> int:
        if self.count == 1:
            return value
        self.store.set(f"{name}/{self.index}", value)
        return min(self.store.get(f"{name}/{index}") for index in range(self.count))

    @contextmanager
    def turn_to_load(self) -> Iterator[None]:
        if self.index >= self.loading_at_once:
            self.store.get(f"loaded/{self.index - self.loading_at_once}")
        yield
        if self.store:
            self.store.set(f"loaded/{self.index}", True)


SOLO = Peers(Ranks())


def meet_peers(store: Store, index: int, host: str, settings: EngineConfig) -> Peers:
    """Every rank calls this. `host` is the address at which the others reach this one."""
    size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    stage, rank = divmod(index, size)
    device = choose_device(settings)
    on_gpu = device.type == "cuda"

    def connect(name: str, rank: int, size: int) -> Transport:
        transport = Nccl(store, name, rank, size) if on_gpu else SocketMesh(store, name, rank, size, host)
        # A broken link shows only in a collective, so run one before minutes go into loading.
        ones = torch.ones(1, device=device)
        transport.add(ones)
        if ones.item() != size:
            raise SetupError(f"A sum over {size} ranks came out wrong. On GPUs, try NCCL_P2P_DISABLE=1.")
        return transport

    def join_stage(name: str) -> TensorGroup:
        transport, wants_custom = connect(name, rank, size), on_gpu and not settings.disable_custom_all_reduce
        return TensorGroup(transport, open_custom_all_reduce(store, name, transport) if wants_custom else None)

    tensor = join_stage(f"stage {stage}") if size > 1 else ALONE
    pipe = connect(f"pipe {rank}", stage, stages) if stages > 1 else None
    at_once = settings.max_parallel_loading_workers or settings.ranks
    return Peers(Ranks(tensor, stage, stages), pipe, store, index, settings.ranks, at_once)
