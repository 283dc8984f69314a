"""The ranks that share one model, and how they find one another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rayllm.config import EngineConfig
from rayllm.engine.layers.ranks import ALONE, Ranks
from rayllm.engine.worker.collectives import Gloo, Nccl, TensorGroup, Transport
from rayllm.engine.worker.device import choose_device


@dataclass(frozen=True)
class Peers:
    """Rank `index` is number index % tensor_parallel_size of stage index // tensor_parallel_size."""

    ranks: Ranks
    pipe: Transport | None = None
    store: Any = None  # a `torch.distributed.Store` that all share
    index: int = 0
    count: int = 1
    loading_at_once: int = 1

    @property
    def is_driver(self) -> bool:
        """The leader schedules and samples. It is in the last stage, where the logits are."""
        return self.ranks.is_last_stage and self.ranks.tensor.rank == 0

    def least(self, name: str, value: int) -> int:
        if self.count == 1:
            return value
        self.store.set(f"{name}/{self.index}", str(value))
        return min(int(self.store.get(f"{name}/{index}")) for index in range(self.count))

    @contextmanager
    def turn_to_load(self) -> Iterator[None]:
        if self.index >= self.loading_at_once:
            self.store.wait([f"loaded/{self.index - self.loading_at_once}"])
        yield
        if self.store:
            self.store.set(f"loaded/{self.index}", "")


SOLO = Peers(Ranks())


def meet_peers(store: Any, index: int, host: str, settings: EngineConfig) -> Peers:
    """Every rank calls this. `host` is the address at which the others reach this one."""
    size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    stage, rank = divmod(index, size)

    def connect(name: str, rank: int, size: int) -> Transport:
        on_gpu = choose_device(settings).type == "cuda"
        return Nccl(store, name, rank, size) if on_gpu else Gloo(store, name, rank, size, host)

    tensor = TensorGroup(connect(f"stage {stage}", rank, size)) if size > 1 else ALONE
    pipe = connect(f"pipe {rank}", stage, stages) if stages > 1 else None
    at_once = settings.max_parallel_loading_workers or settings.ranks
    return Peers(Ranks(tensor, stage, stages), pipe, store, index, settings.ranks, at_once)
