"""Safetensors files.

The format's own library does not tell where a tensor lies in its file, which a fast read needs.
"""

import json
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from rayllm.engine.weights.source import Tensors
from rayllm.errors import SetupError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Safetensors(Tensors):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__()
        self.origins: dict[int, tuple[BinaryIO, int]] = {}  # by a storage's address: its file and offset
        self.files = [path.open("rb") for path in paths]
        for file in self.files:
            try:
                self.map(file)
            except (ValueError, KeyError, TypeError, RuntimeError) as error:
                self.close()
                raise SetupError(f"{file.name} is truncated or damaged ({error}). Fetch it again.") from error

    def map(self, file: BinaryIO) -> None:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        data_start = 8 + int.from_bytes(memory[:8], "little")
        if data_start > len(memory):
            raise ValueError("it has no safetensors header")
        header: dict[str, Any] = json.loads(memory[8:data_start])
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, stop = (data_start + offset for offset in entry["data_offsets"])
            if stop > len(memory):
                raise ValueError(f"it ends before {name} does")
            if start < stop:
                tensor = torch.frombuffer(memoryview(memory)[start:stop], dtype=DTYPES[entry["dtype"]])
                self.tensors[name] = tensor.view(entry["shape"])
                self.origins[tensor.data_ptr()] = file, start

    def read(self, view: Tensor, out: Tensor) -> None:
        """One system call where it can be: going through the mapping would fault in page after page."""
        address = view.untyped_storage().data_ptr()
        if address not in self.origins or not view.is_contiguous():
            return super().read(view, out)
        file, start = self.origins[address]
        buffer = out.view(torch.uint8).numpy().data
        if os.preadv(file.fileno(), [buffer], start + view.data_ptr() - address) != out.nbytes:
            raise SetupError(f"{file.name} was truncated while it was being read.")

    def close(self) -> None:
        for file in self.files:
            file.close()
