"""Names a LoRA adapter by its content, so that a cache never confuses two. No torch."""

import hashlib
import logging
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from pydantic import SecretStr

from rayllm.engine.download import fetch, is_uri
from rayllm.engine.files import refuse_lfs_pointer
from rayllm.engine.step import Adapter
from rayllm.errors import EngineError, RequestError, SetupError, UnknownModelError

logger = logging.getLogger("rayllm")

FOLDER_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)  # no separator, no `..`, and no escape of a URI's
FILES = ["adapter_config.json", "adapter_model.safetensors"]


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in PEFT's layout, as a folder, a URI or a hub name. Its files identify it; the id is not used."""

    lora_name: str
    lora_int_id: int
    lora_path: str | Path


def open_adapter(
    name: str, path: str | Path, download_dir: str | None = None, token: SecretStr | None = None
) -> Adapter:
    try:
        folder = locate(str(path), download_dir, token)
        return Adapter(name, str(Path(path).absolute() if Path(path).is_dir() else path), digest_of(folder))
    except (SetupError, OSError) as error:
        raise RequestError(f"The adapter {name!r} cannot be read: {error}", "lora_request") from None


def open_adapters(paths: dict[str, str], download_dir: str | None, token: SecretStr | None) -> list[Adapter]:
    """Those that an operator has listed, so one that cannot be read is a fault of the set-up."""
    try:
        return [open_adapter(name, path, download_dir, token) for name, path in paths.items()]
    except RequestError as error:
        raise SetupError(str(error)) from None


def open_adapter_in(adapters_dir: str, folder: str, name: str, download_dir: str | None = None) -> Adapter:
    """`folder` comes from a client, who can neither leave the directory nor learn where it is."""
    unknown = UnknownModelError(f"The adapter {name!r:.200} does not exist.", "model")
    is_local = not is_uri(adapters_dir)
    path = f"{Path(adapters_dir).absolute() if is_local else adapters_dir.rstrip('/')}/{folder}"
    if is_local and not Path(adapters_dir).is_dir():  # a trainer may yet make it, so the server has started
        logger.warning("adapters_dir is %s, which is no folder on this node.", Path(adapters_dir).absolute())
    if not FOLDER_NAME.fullmatch(folder) or (is_local and not Path(path).is_dir()):
        raise unknown
    try:
        return Adapter(name, path, digest_of(locate(path, download_dir)))
    except (SetupError, OSError) as error:
        if isinstance(error.__cause__ or error, FileNotFoundError | NotADirectoryError):
            raise unknown from None
        logger.error("The adapter %r cannot be read: %s", name, error)
        raise EngineError(f"The adapter {name!r} cannot be read. The server's log has the cause.") from None


@cache
def locate(path: str, download_dir: str | None, token: SecretStr | None = None) -> Path:
    """Asks the hub or the bucket once, not for every request. An upload that is not yet whole is not remembered."""
    folder = fetch(path, FILES, None, download_dir, token)
    if missing := [name for name in FILES if not (folder / name).exists()]:
        raise FileNotFoundError(f"{path} has no {' or '.join(missing)}.")
    return folder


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
