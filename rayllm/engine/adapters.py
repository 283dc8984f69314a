"""Names a LoRA adapter by its content, so that a cache never confuses two. No torch."""

import hashlib
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from rayllm.engine.download import fetch
from rayllm.engine.files import refuse_lfs_pointer
from rayllm.engine.step import Adapter
from rayllm.errors import RequestError, SetupError

FILES = ["adapter_config.json", "adapter_model.safetensors"]


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in PEFT's layout, as a folder, a URI or a hub name. Its files identify it; the id is not used."""

    lora_name: str
    lora_int_id: int
    lora_path: str | Path


def open_adapter(name: str, path: str | Path, download_dir: str | None = None) -> Adapter:
    try:
        folder = locate(str(path), download_dir)
        return Adapter(name, str(Path(path).absolute() if Path(path).is_dir() else path), digest_of(folder))
    except (SetupError, OSError) as error:
        raise RequestError(f"The adapter {name!r} cannot be read: {error}", "lora_request") from None


@cache
def locate(path: str, download_dir: str | None) -> Path:
    """Asks the hub once, not for every request."""
    return fetch(path, FILES, None, download_dir)


def digest_of(folder: Path) -> str:
    stats = [(folder / name).stat() for name in FILES]
    return hash_files(folder.absolute(), tuple((stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in stats))


@lru_cache(maxsize=4096)
def hash_files(folder: Path, version: object) -> str:
    """`version` only keys the cache: it changes when a file does."""
    digest = hashlib.sha256()
    for name in FILES:
        with refuse_lfs_pointer(folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
