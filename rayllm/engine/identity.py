"""Which weights a name stands for, and whether two engines would write the same reply. No torch."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from msgspec import json

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint, open_checkpoint
from rayllm.engine.download import fetch, is_uri
from rayllm.engine.storage import list_remote

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.pt", "*.tensors", "*_Dense/*")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.*", "merges.txt", "*.tiktoken")
# Batch sizes, caches, graphs and drafts change no token, so replicas may differ in all other settings.
NUMERIC_SETTINGS = {"dtype", "device", "quantization", "kv_cache_dtype", "tensor_parallel_size"}
HASHED_AT_ONCE = 16 << 20
THREADS = 8


def pin_revisions(model: str, settings: EngineConfig) -> EngineConfig:
    """Resolves the hub's branches to commits, so that all who get these settings read the same files."""
    pinned = {"revision": commit_of(model, open_checkpoint(model, settings).folder)}
    if (settings.tokenizer or settings.tokenizer_revision) and not settings.skip_tokenizer_init:
        name = settings.tokenizer or model
        folder = fetch(name, ["*token*.json"], settings.tokenizer_revision, settings.download_dir, settings.hf_token)
        pinned["tokenizer_revision"] = commit_of(name, folder)
    return settings.model_copy(update={key: commit for key, commit in pinned.items() if commit})


def commit_of(name: str, folder: Path) -> str | None:
    """The hub's cache names each snapshot by its commit."""
    return folder.name if folder.parent.name == "snapshots" and not Path(name).expanduser().is_dir() else None


class FileVersion(NamedTuple):
    path: Path
    size: int
    inode: int
    changed_ns: int


def versions_of(paths: list[Path]) -> list[FileVersion]:
    stats = ((path, path.stat()) for path in paths if path.is_file())
    return [FileVersion(path, stat.st_size, stat.st_ino, stat.st_ctime_ns) for path, stat in stats]


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def weight_files(checkpoint: Checkpoint, settings: EngineConfig) -> list[FileVersion]:
    """Those that only their content identifies. A commit does that for the hub's."""
    scales = [Path(settings.quantization_param_path)] if settings.quantization_param_path else []
    if settings.load_format == "tensorizer" and (uri := settings.model_loader_extra_config.tensorizer_uri):
        return versions_of([Path(uri), *scales])
    if settings.load_format == "dummy" or commit_of(checkpoint.name, checkpoint.folder):
        return versions_of(scales)
    return versions_of(matching(checkpoint.folder, WEIGHT_FILES) + scales)


def fingerprint(checkpoint: Checkpoint, settings: EngineConfig, tokenizer_folder: Path | None) -> int:
    """Equal for engines that continue a reply alike. It reads the weights whole, unless it has before."""
    vocabulary = versions_of(matching(tokenizer_folder, VOCABULARY_FILES)) if tokenizer_folder else []
    facts = [
        checkpoint.config,
        checkpoint.eos_token_ids,
        commit_of(checkpoint.name, checkpoint.folder),
        settings.model_dump(include=NUMERIC_SETTINGS),
        settings.load_format == "dummy",
        remote_version(settings),
        [hash_file(version) for version in weight_files(checkpoint, settings) + vocabulary],
    ]
    return digest_of(facts)


def weights_digest(checkpoint: Checkpoint, settings: EngineConfig) -> int:
    """Of the weights alone."""
    hashes = [hash_file(version) for version in weight_files(checkpoint, settings)]
    return digest_of([commit_of(checkpoint.name, checkpoint.folder), hashes])


def stored_weights(checkpoint: Checkpoint, settings: EngineConfig) -> int:
    """A digest that needs no download. Remote files count by the versions that their storage lists."""
    if not is_uri(checkpoint.name):
        return digest_of([remote_version(settings), weights_digest(checkpoint, settings)])
    dense = [f"{path.name}/*" for path in sorted(checkpoint.folder.glob("*_Dense"))]
    return digest_of(
        [remote_version(settings), list_remote(checkpoint.name, [*WEIGHT_FILES, *dense], settings.revision)]
    )


def digest_of(facts: object) -> int:
    return int.from_bytes(hashlib.sha256(json.encode(facts, order="sorted")).digest()[:7])


def remote_version(settings: EngineConfig) -> tuple[str, str | None] | None:
    """Of the one kind of weights that is never copied to a local file."""
    uri = settings.model_loader_extra_config.tensorizer_uri
    if settings.load_format != "tensorizer" or not (uri and is_uri(uri)):
        return None
    from rayllm.engine.weights.tensorized import read_etag  # only this format makes a replica import torch

    return uri, read_etag(uri, settings.model_loader_extra_config)


@cache
def hash_file(version: FileVersion) -> bytes:
    with version.path.open("rb") as file, ThreadPoolExecutor(THREADS) as pool:
        parts = pool.map(partial(hash_part, file.fileno()), range(0, version.size, HASHED_AT_ONCE))
        return hashlib.sha256(b"".join(parts)).digest()


def hash_part(descriptor: int, offset: int) -> bytes:
    return hashlib.sha256(os.pread(descriptor, HASHED_AT_ONCE, offset)).digest()
