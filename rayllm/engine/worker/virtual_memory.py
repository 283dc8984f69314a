"""GPU memory that can be given back while its addresses stay, by the CUDA driver's virtual memory management."""

import ctypes
import weakref
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from rayllm.engine.rounding import round_up

# From cuda.h.
CU_MEM_ALLOCATION_TYPE_PINNED = 1
CU_MEM_LOCATION_TYPE_DEVICE = 1
CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3
CU_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1
CUDA_ERROR_OUT_OF_MEMORY = 2
ZERO = c_uint64(0)


class CUmemLocation(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class CUmemAllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", CUmemLocation),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", c_uint64),
    )


class CUmemAccessDesc(ctypes.Structure):
    _fields_ = (("location", CUmemLocation), ("flags", c_int))


@cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(driver(), function)(*arguments):
        driver().cuGetErrorString(status, byref(text := c_char_p()))
        kind = torch.OutOfMemoryError if status == CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise kind(f"{function} failed with CUDA error {status}: {(text.value or b'').decode()}")


class Region:
    """A range of addresses. It begins mapped, and lasts as long as any tensor in it."""

    mapped: ClassVar["weakref.WeakSet[Region]"] = weakref.WeakSet()

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.device = device
        self.location = CUmemLocation(CU_MEM_LOCATION_TYPE_DEVICE, device.index)
        self.properties = CUmemAllocationProp(type=CU_MEM_ALLOCATION_TYPE_PINNED, location=self.location)
        torch.cuda.synchronize(device)  # which also gives this thread the context
        unit = c_size_t()
        call("cuMemGetAllocationGranularity", byref(unit), byref(self.properties), CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)
        self.address, self.size = c_uint64(), c_size_t(round_up(nbytes, unit.value))
        call("cuMemAddressReserve", byref(self.address), self.size, unit, ZERO, ZERO)
        self.mapping, cleanup = ExitStack(), ExitStack()
        cleanup.callback(call, "cuMemAddressFree", self.address, self.size)
        cleanup.callback(self.mapping.close)
        weakref.finalize(self, cleanup.close).atexit = False
        self.map()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.size.value,), "typestr": "|u1", "data": (self.address.value, False), "version": 2}

    def tensor(self) -> Tensor:
        """All its bytes. Ask while it is mapped."""
        return torch.as_tensor(self, device=self.device)

    def map(self) -> None:
        """Puts memory behind the addresses, with any content."""
        if self in Region.mapped:
            return
        handle = c_uint64()
        call("cuMemCreate", byref(handle), self.size, byref(self.properties), ZERO)
        try:
            call("cuMemMap", self.address, self.size, ZERO, handle, ZERO)
        finally:
            call("cuMemRelease", handle)  # the mapping alone keeps the memory
        with ExitStack() as mapping:
            mapping.callback(call, "cuMemUnmap", self.address, self.size)
            access = CUmemAccessDesc(self.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
            call("cuMemSetAccess", self.address, self.size, byref(access), c_size_t(1))
            self.mapping.push(mapping.pop_all())
        Region.mapped.add(self)

    def unmap(self) -> None:
        """No work that uses it may be queued."""
        self.mapping.close()
        Region.mapped.discard(self)


def mapped_bytes(device: torch.device) -> int:
    """torch's allocator does not know of these."""
    return sum(region.size.value for region in Region.mapped if region.device == device)
