"""Finds a model's files, and reads the few facts that the host needs too. No torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from rayllm.config import EngineConfig


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path  # holds the small files; the weights are fetched by whoever loads them
    config: dict[str, Any]
    generation_config: dict[str, Any]
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]


def fetch(name: str, patterns: list[str], revision: str | None, download_dir: str | None) -> Path:
    """Returns the folder of a model, downloading the matching files if it is on the hub."""
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=patterns, revision=revision, cache_dir=download_dir))


def open_checkpoint(model: str, settings: EngineConfig) -> Checkpoint:
    folder = fetch(model, ["config.json", "generation_config.json"], settings.revision, settings.download_dir)
    config = json.loads((folder / "config.json").read_bytes())
    defaults = folder / "generation_config.json"
    generation_config = json.loads(defaults.read_bytes()) if defaults.exists() else {}
    eos = generation_config.get("eos_token_id", config.get("eos_token_id"))
    context = config.get("max_position_embeddings") or config["n_positions"]
    return Checkpoint(
        name=model,
        folder=folder,
        config=config,
        generation_config=generation_config,
        vocab_size=config["vocab_size"],
        max_model_len=settings.max_model_len or context,
        eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
    )
