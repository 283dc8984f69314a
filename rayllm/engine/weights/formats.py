"""Chooses a checkpoint's weight files, and fetches no others."""

from collections.abc import Callable
from pathlib import Path

import torch

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.download import fetch
from rayllm.engine.files import read_json, refuse_lfs_pointer
from rayllm.engine.weights.dummy import Dummy
from rayllm.engine.weights.pickles import Pickles
from rayllm.engine.weights.safetensors import Safetensors
from rayllm.engine.weights.source import Source
from rayllm.engine.weights.tensorized import Tensorized
from rayllm.errors import SetupError, some_of

FILES: dict[str, tuple[str, str, Callable[[list[Path]], Source]]] = {
    "safetensors": ("model.safetensors", "*.safetensors", Safetensors),
    "pt": ("pytorch_model.bin", "*.pt", Pickles),
}


def open_source(checkpoint: Checkpoint, settings: EngineConfig, device: torch.device) -> Source:
    if settings.load_format == "dummy":
        return Dummy(device)
    if settings.load_format == "tensorizer":
        extra = settings.model_loader_extra_config
        uri = extra.tensorizer_uri or fetch_weights(checkpoint, ["model.tensors"], settings) / "model.tensors"
        return Tensorized(str(uri), extra)
    formats = list(FILES.values()) if settings.load_format == "auto" else [FILES[settings.load_format]]
    for name, _, source in formats:
        if paths := find_files(checkpoint, name, settings):
            return source([*map(refuse_lfs_pointer, paths)])
    for _, pattern, source in formats:  # quantizers name their one file as they please
        folder = fetch_weights(checkpoint, [pattern], settings)
        if len(paths := list(folder.glob(pattern))) == 1:
            return source([*map(refuse_lfs_pointer, paths)])
    names = " or ".join(name for name, *_ in formats)
    raise SetupError(f"{checkpoint.name} has no {names}, whole or sharded. Check `model` and `load_format`.")


def open_module(checkpoint: Checkpoint, folder: str, settings: EngineConfig) -> Source:
    """The weights of one of sentence-transformers' modules."""
    for name, _, source in FILES.values():
        if paths := find_files(checkpoint, f"{folder}/{name}", settings):
            return source([*map(refuse_lfs_pointer, paths)])
    raise SetupError(f"modules.json lists {folder}, and {checkpoint.name} has no weights there.")


def find_files(checkpoint: Checkpoint, name: str, settings: EngineConfig) -> list[Path]:
    """The file of this name, or else the shards that its index lists."""
    index = f"{name}.index.json"
    folder = fetch_weights(checkpoint, [name, index], settings)
    if (folder / name).exists():
        return [folder / name]
    if not (folder / index).exists():
        return []
    shards = sorted(set(read_json(folder / index).get("weight_map", {}).values()))
    folder = fetch_weights(checkpoint, shards, settings)
    if missing := [shard for shard in shards if not (folder / shard).exists()]:
        raise SetupError(f"{folder} lacks {some_of(missing)}, which {index} lists.")
    return [folder / shard for shard in shards]


def fetch_weights(checkpoint: Checkpoint, patterns: list[str], settings: EngineConfig) -> Path:
    return fetch(checkpoint.name, patterns, settings.revision, settings.download_dir, settings.hf_token)
