"""Replays the forward pass of small steps from CUDA graphs.

The kernels read a step's rows from device memory, so one graph serves every step of its size,
however its tokens fall into rows. The smallest sizes have a second one, for short contexts.
"""

import bisect
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.ops.attention.plan import SHORT_TOKENS
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.worker.slots import Rows

# Past the last size a step is long enough for the host to launch the next one meanwhile.
SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, *range(256, 1025, 64))


class Forward(Protocol):
    def __call__(self, slots: Tensor, starts: Tensor, token_count: int, *, short: bool = False) -> Tensor:
        """Gives the hidden states."""


class CudaGraphs:
    def __init__(self, forward: Forward, max_tokens: int, device: torch.device) -> None:
        self.sizes = SIZES[: bisect.bisect_left(SIZES, max_tokens) + 1]
        self.rows = torch.zeros(2, self.sizes[-1] + 1, dtype=torch.int32, device=device)
        self.loaded = b"", b""  # the slots and starts that `rows` holds
        self.captured: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # by size and `short`
        slots, starts = self.rows
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            # Libraries set up a stream at its first use, which a capture forbids. All rows are empty.
            forward(slots[: self.sizes[-1]], starts, self.sizes[-1])
            # The largest goes first, so that the others fit in its memory.
            for size in reversed(self.sizes):
                for short in sorted({False, size <= SHORT_TOKENS}):
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    self.captured[size, short] = graph, forward(slots[:size], starts[: size + 1], size, short=short)
                    graph.capture_end()
        stream.synchronize()

    def fits(self, rows: Rows) -> bool:
        return rows.token_count <= self.sizes[-1]

    def replay(self, rows: Rows) -> Tensor:
        """Gives the hidden states of all tokens, and of the padding after them."""
        # Most steps of decoding have the rows of the one before.
        if (key := (rows.slots.tobytes(), rows.starts.tobytes())) != self.loaded:
            self.load(rows)
            self.loaded = key
        graph, hidden = self.captured[self.sizes[bisect.bisect_left(self.sizes, rows.token_count)], rows.short]
        graph.replay()
        return hidden

    def load(self, rows: Rows) -> None:
        padded = np.zeros(self.rows.shape, np.int32)
        padded[0, : len(rows.slots)] = rows.slots
        padded[1] = rows.token_count
        padded[1, : len(rows.starts)] = rows.starts
        self.rows.copy_(upload(padded, np.int32, self.rows.device))
