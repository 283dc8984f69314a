"""Chooses the device and the number format."""

import torch

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.pooling_config import ENCODERS
from rayllm.errors import SetupError


def choose_device(settings: EngineConfig) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SetupError('device is "cuda", but torch finds no GPU. Check the driver, or set it to "cpu".')
    if (capability := torch.cuda.get_device_capability()) < (8, 0):
        raise SetupError(
            f"rayllm needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}. "
            'Set device to "cpu".'
        )
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(settings: EngineConfig, checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    saved = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if checkpoint.config.get("model_type") in ENCODERS and saved != "bfloat16":
        return torch.float16  # their numbers fit, and it keeps three more bits
    return torch.float16 if saved == "float16" else torch.bfloat16
