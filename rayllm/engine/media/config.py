"""Whether a checkpoint takes images, from its small files alone."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rayllm.engine.files import read_optional

FILES = ["processor_config.json", "preprocessor_config.json"]
MODEL_TYPES = (
    *("gemma3", "gemma4", "idefics3", "llava", "mistral3", "smolvlm"),
    *("qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
)


@dataclass(frozen=True, eq=False)
class VisionConfig:
    model: dict[str, Any]  # all of config.json
    processor: dict[str, Any]
    image_processor: dict[str, Any]


def read_vision(config: dict[str, Any], fetch: Callable[[list[str]], Path]) -> VisionConfig | None:
    """Gives None unless the checkpoint has a known tower, and says how to prepare its pixels."""
    if config.get("model_type") not in MODEL_TYPES or not config.get("vision_config"):
        return None
    folder = fetch(FILES)
    processor, older = (read_optional(folder / name) for name in FILES)
    image_processor = processor.get("image_processor") or older
    return VisionConfig(config, processor, image_processor) if image_processor else None
