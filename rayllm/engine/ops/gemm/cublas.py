"""GEMMs by cuBLAS, for the GPUs and shapes that our own kernel does not take.

Without split-K its rows do not depend on one another, but NVIDIA does not promise that. So cuBLAS only
ever sees a few row counts, and for each shape only those that were seen to give the same bits.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# For under 32 rows, cuBLAS without split-K picks a kernel three times as slow.
ROW_COUNTS = (*range(32, 256, 32), *range(256, 1024, 128), 1024, 2048)
BASE_ROWS = 128  # whose bits count as the right ones
MAX_CHECKED_OUTPUTS = 1 << 27

invariant_rows: dict[tuple[torch.Size, torch.dtype, bool], list[int]] = {}
settings_lock = threading.Lock()  # or one thread would put the settings back while another relies on them


def cublas_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with settings_lock, without_split_k():
        # A worker's first step is its profile run, so the check happens at the start.
        if (kind := (weight.shape, weight.dtype, bias is None)) not in invariant_rows:
            invariant_rows[kind] = find_invariant_rows(weight, bias)
        counts, results = invariant_rows[kind], []
        for rows in x.split(counts[-1]):
            padding = counts[bisect_left(counts, len(rows))] - len(rows)
            padded = F.pad(rows, (0, 0, 0, padding)) if padding else rows.contiguous()
            results.append(F.linear(padded, weight, bias)[: len(rows)])
        return torch.cat(results) if len(results) > 1 else results[0]


def find_invariant_rows(weight: Tensor, bias: Tensor | None) -> list[int]:
    counts = [rows for rows in ROW_COUNTS if rows <= max(MAX_CHECKED_OUTPUTS // len(weight), BASE_ROWS)]
    noise = torch.Generator(weight.device).manual_seed(0)
    base = torch.randn(BASE_ROWS, weight.shape[1], generator=noise, device=weight.device).to(weight.dtype)
    expected = F.linear(base, weight, bias)
    # Shifted by one, so that a row that depends on its place shows too.
    order = torch.arange(1, counts[-1] + 1, device=weight.device) % BASE_ROWS
    same = [rows for rows in counts if F.linear(base[order[:rows]], weight, bias).equal(expected[order[:rows]])]
    return same or [1]


@contextmanager
def without_split_k() -> Iterator[None]:
    """These settings are the whole process's, so they are put back."""
    cuda: Any = torch.backends.cuda
    names = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"
    library = cuda.preferred_blas_library()
    before = [(getattr(cuda.matmul, name), getattr(cuda.matmul, f"{name}_split_k")) for name in names]
    cuda.preferred_blas_library("cublaslt")
    for name in names:
        setattr(cuda.matmul, name, (False, False))
    try:
        yield
    finally:
        cuda.preferred_blas_library(library)
        for name, value in zip(names, before, strict=True):
            setattr(cuda.matmul, name, value)
