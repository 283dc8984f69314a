"""Products by cuBLAS, for the GPUs and shapes that our own kernel does not take.

Without split-K its rows do not depend on one another. NVIDIA does not promise that, so it is checked.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

LEAST_ROWS = 32  # for fewer, cuBLAS without split-K picks a kernel three times as slow
CHECKED_ROWS = (32, 40, 64, 128, 256, 1024)

checked: set[tuple[torch.Size, torch.dtype, bool]] = set()
settings_lock = threading.Lock()  # or one thread would put the settings back while another relies on them


def cublas_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with settings_lock, without_split_k():
        # A worker's first step is its rehearsal, so this happens at the start.
        if (kind := (weight.shape, weight.dtype, bias is None)) not in checked:
            checked.add(kind)
            check_rows_are_independent(weight, bias)
        if len(x) >= LEAST_ROWS:
            return F.linear(x, weight, bias)
        return F.linear(F.pad(x, (0, 0, 0, LEAST_ROWS - len(x))), weight, bias)[: len(x)]


def check_rows_are_independent(weight: Tensor, bias: Tensor | None) -> None:
    noise = torch.Generator(weight.device).manual_seed(0)
    x = torch.randn(max(CHECKED_ROWS), weight.shape[1], generator=noise, device=weight.device).to(weight.dtype)
    first, *others = (F.linear(x[:rows], weight, bias)[:LEAST_ROWS].clone() for rows in CHECKED_ROWS)
    if not all(map(first.equal, others)):
        warnings.warn(
            f"On this {torch.cuda.get_device_name(weight.device)}, cuBLAS rounds a product with a matrix of "
            f"{list(weight.shape)} differently for different batches. Answers may vary with the load.",
            stacklevel=2,
        )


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
