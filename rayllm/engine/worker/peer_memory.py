"""Sets up the custom all-reduce between the ranks of a stage, by CUDA IPC."""

import logging
from typing import Any

import torch

from rayllm.engine.ops.distributed.custom_all_reduce import MAX_RANKS, CustomAllReduce, inbox_bytes
from rayllm.engine.ops.distributed.ordered_sum import ordered_sum
from rayllm.engine.worker.collectives import Store, Transport

CHECKED_SHAPES = (1, 8), (5, 8192), (128, 1024)
PATIENCE_S = 5

logger = logging.getLogger(__name__)


def open_custom_all_reduce(store: Store, name: str, nccl: Transport) -> CustomAllReduce | None:
    """Every rank calls this. Either all get one that has agreed with NCCL, or none does."""
    from cupy.cuda import runtime

    def from_all(key: str, value: Any) -> list[Any]:
        store.set(f"{name}/{key}/{nccl.rank}", value)
        return [store.get(f"{name}/{key}/{rank}") for rank in range(nccl.size)]

    if nccl.size > MAX_RANKS:
        return None
    own = runtime.malloc(inbox_bytes())  # torch's memory may be of a kind that has no IPC handle
    runtime.memset(own, 0, inbox_bytes())
    runtime.deviceSynchronize()
    handle, inboxes, fault = None, [], None
    try:
        handle = runtime.ipcGetMemHandle(own)
    except runtime.CUDARuntimeError as error:
        fault = str(error)
    handles = from_all("handle", handle)
    try:
        for rank, handle in enumerate(handles if all(handles) else []):
            inboxes.append(own if rank == nccl.rank else runtime.ipcOpenMemHandle(handle))
    except runtime.CUDARuntimeError as error:
        fault = str(error)
    faults = from_all("opened", fault)
    if not any(faults):
        agrees = agrees_with(nccl, CustomAllReduce(nccl.rank, inboxes, PATIENCE_S))
        faults = from_all("checked", None if agrees else "its sums differ from NCCL's")
    if any(faults):
        logger.warning("The ranks sum over NCCL, since the custom all-reduce cannot run: %s", max(filter(None, faults)))
        return None
    return CustomAllReduce(nccl.rank, inboxes)


def agrees_with(nccl: Transport, custom: CustomAllReduce) -> bool:
    noise = torch.Generator("cuda").manual_seed(nccl.rank)
    terms = [torch.randn(shape, generator=noise, device="cuda").bfloat16() for shape in CHECKED_SHAPES]
    # Every rank makes every call, whatever it has seen.
    same = [ordered_sum(nccl.gather(x)).equal(custom(x)) for x in terms]
    return all(same)
