"""Moves small arrays to the device without waiting for it."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    # A copy from pageable memory could wait for the steps in flight.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
