"""Loads the CUDA extension, which `setup.py` built from `kernels/`."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rayllm.errors import SetupError

PACKAGE = Path(__file__).parents[3]
LIBRARY = PACKAGE / "libkernels.so"
SOURCES = PACKAGE.parent / "kernels"
REBUILD = "Put nvcc on the PATH and install rayllm again (in a checkout: `make kernels`)."


def uses_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.dtype != torch.float32


@functools.cache
def kernels() -> Any:
    import tvm_ffi

    if not LIBRARY.exists():
        raise SetupError(f"rayllm was installed without its CUDA kernels. {REBUILD}")
    library = tvm_ffi.load_module(str(LIBRARY))
    if (SOURCES / "common/common.cuh").exists() and library.source_digest() != source_digest():
        raise SetupError(f"The CUDA kernels are older than their sources in {SOURCES}. {REBUILD}")
    return library


@functools.cache
def has_hopper_kernels() -> bool:
    """Whether this GPU runs the code built for 9.0a. Any other runs the code for 8.0."""
    return bool(kernels().runs_hopper_code())


def describe_extension() -> str:
    try:
        digest = f"{kernels().source_digest():012x}"
    except SetupError:
        return f"{'stale' if LIBRARY.exists() else 'not built'}. {REBUILD}"
    if not torch.cuda.is_available():
        return f"built from sources {digest}"
    return f"built from sources {digest}; this GPU runs the code for {'9.0a' if has_hopper_kernels() else '8.0'}"


def source_digest() -> int:
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.cu*")))
    return int(hashlib.sha256(sources).hexdigest()[:12], 16)
