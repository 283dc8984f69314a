"""All-reduce over peer memory, for small steps. See `kernels/distributed/all_reduce.cuh`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels

MAX_RANKS, MAX_ROWS, MAX_ROW_SIZE = 8, 128, 8192
MAX_SENT_BYTES = 4 << 20  # a rank sends all of x to every other, so past this two rounds of NCCL move far less


def inbox_bytes() -> int:
    return int(kernels().inbox_bytes())


class CustomAllReduce:
    """`inboxes` has the address of each rank's, which begins as zeros. A wait gives up after `patience_s`, if any."""

    def __init__(self, rank: int, inboxes: Sequence[int], patience_s: float = 0) -> None:
        self.size = len(inboxes)
        self.peers = torch.tensor([rank, int(patience_s * 1e9), *inboxes], device="cpu")

    def takes(self, x: Tensor) -> bool:
        if not (uses_kernels(x) and x.dim() == 2 and x.is_contiguous()):
            return False
        rows, size = x.shape
        fits = 0 < rows <= MAX_ROWS and size <= MAX_ROW_SIZE and size % 8 == 0
        return fits and x.nbytes * (self.size - 1) <= MAX_SENT_BYTES

    def __call__(self, x: Tensor) -> Tensor:
        """In place."""
        kernels().all_reduce(x, self.peers)
        return x
