"""Moves small arrays to the device without waiting for it."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    if device.type == "cpu":
        return tensor
    # A copy from pageable memory could wait for the steps in flight.
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = tensor.numpy()  # torch's own copy would wake its threads, which then spin
    return pinned.to(device, non_blocking=True)
