"""Brings stored tensors to the device, in parallel, without a second copy of them anywhere."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor

from rayllm.engine.progress import ProgressBar
from rayllm.engine.weights.source import Source

THREADS = 8
CHUNK_BYTES = 16 << 20


class Copier:
    """Allocates each tensor at once and fills it in the background. All are full when the context ends.

    A thread reads a chunk into its own buffer, pinned if the device is a GPU, and sends it on its own
    stream, so that some threads read while others' chunks cross the bus.
    """

    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype, num_ranks: int = 1) -> None:
        self.source = source
        self.device = device
        self.dtype = dtype
        self.for_decoding = True  # whether the matrices will mostly multiply few rows
        self.pool = ThreadPoolExecutor(THREADS, "copier")
        self.thread = threading.local()
        self.pending: deque[Future[int]] = deque()
        share = source.nbytes and source.nbytes // num_ranks  # roughly: some tensors go to every rank, some to none
        self.progress = ProgressBar(desc="Loading weights", total=share, unit="B", unit_scale=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self.progress, self.pool:
            self.wait(leaving=0)
            if not any(error):
                self.progress.total = self.progress.n

    def place(self, pieces: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """The pieces, one after another along their first dimension, as one tensor on the device."""
        shape = sum(map(len, pieces)), *pieces[0].shape[1:]
        return self.fill(torch.empty(shape, dtype=dtype or self.dtype, device=self.device), pieces)

    def fill(self, placed: Tensor, pieces: Sequence[Tensor]) -> Tensor:
        """The same, into a tensor that may have its rows in any shape and with any strides."""
        # The memory may have been another tensor's, which work queued on this stream still uses.
        free = torch.cuda.current_stream(self.device).record_event() if placed.is_cuda else None
        for target, piece in zip(placed.split([*map(len, pieces)]), pieces, strict=True):
            if piece.is_cuda or not piece.numel():
                target.copy_(piece.view(target.shape))
                continue
            rows = CHUNK_BYTES // piece[0].nbytes
            for chunk in zip(target.split(rows), piece.split(rows), strict=True):
                self.wait(leaving=4 * THREADS)  # a source that cannot map its tensors must not run far ahead
                self.pending.append(self.pool.submit(self.copy, *chunk, free))
        return placed

    def wait(self, leaving: int) -> None:
        while len(self.pending) > leaving:
            self.progress.update(self.pending.popleft().result())

    @torch.inference_mode()  # the caller may have allocated the target in that mode
    def copy(self, target: Tensor, chunk: Tensor, free: torch.cuda.Event | None) -> int:
        thread = self.thread
        if not hasattr(thread, "buffer"):
            if target.is_cuda:
                torch.cuda.set_device(target.device)
                torch.cuda.set_stream(torch.cuda.Stream())
            thread.buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=target.is_cuda)
        staged = thread.buffer[: chunk.nbytes].view(chunk.dtype).view(chunk.shape)
        self.source.read(chunk, staged)
        if free is None:
            target.copy_(staged.view(target.shape))
        else:
            stream = torch.cuda.current_stream()
            stream.wait_event(free)
            target.copy_(staged.view(target.shape), non_blocking=True)  # only then does a cast run on the GPU
            stream.synchronize()
        return chunk.nbytes


class DryCopier(Copier):
    """Reads nothing, and places zeros."""

    def fill(self, placed: Tensor, pieces: Sequence[Tensor]) -> Tensor:
        return placed.zero_()
