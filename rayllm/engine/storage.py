"""Mirrors files from S3, Google Cloud Storage or ModelScope to a local folder, once for each node. No torch."""

import glob
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatch
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from filelock import FileLock, Timeout
from huggingface_hub.constants import HF_HOME

from rayllm.engine.progress import ProgressBar
from rayllm.errors import SetupError

PART_BYTES = 16 << 20
S3_SILENCE_S = 60  # by default a request fails if nothing arrives for 3 s
THREADS = 16  # one connection to a bucket gives well under a tenth of a node's bandwidth
GCS_RETRY_S = 30  # its client's own limit is 15 minutes

Progress = Callable[[int], object]  # takes a number of new bytes

clients_lock = threading.Lock()


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    version: str  # changes with the content


class Storage(Protocol):
    def list_files(self, wanted: Callable[[str], bool], subfolder: str = "") -> list[RemoteFile]:
        """Only one level: a training run's folder may hold many checkpoints beneath it. `subfolder` ends with `/`."""

    def download(self, file: RemoteFile, target: Path, progress: Progress) -> None: ...


def mirror(uri: str, patterns: list[str], revision: str | None, download_dir: str | None) -> Path:
    """Returns a folder in which the matching files are as they are at the URI now."""
    uri = uri.rstrip("/")
    scheme, _, path = uri.partition("://")
    digest = sha256(f"{uri} {revision}".encode()).hexdigest()[:16]
    folder = Path(download_dir or HF_HOME).expanduser().absolute() / "rayllm" / f"{scheme}-{Path(path).name}-{digest}"
    with open_storage(uri, revision) as storage:
        sync(storage, folder, patterns)
    return folder


def list_remote(uri: str, patterns: list[str], revision: str | None) -> list[RemoteFile]:
    with open_storage(uri.rstrip("/"), revision) as storage:
        return list_matching(storage, patterns)


@contextmanager
def open_storage(uri: str, revision: str | None) -> Iterator[Storage]:
    scheme, _, path = uri.partition("://")
    if scheme not in ("s3", "gs", "modelscope"):
        raise SetupError(f"{uri} must begin with s3://, gs:// or modelscope://, or be a hub name such as org/name.")
    try:
        yield ModelScope(path, revision) if scheme == "modelscope" else Bucket(scheme, path)
    except ImportError as error:
        extra = "modelscope" if scheme == "modelscope" else "buckets"
        raise SetupError(f"{uri} needs {error.name}. Run: pip install 'rayllm[{extra}]'") from error
    except Exception as error:  # each client has kinds of its own
        raise SetupError(f"{uri} cannot be downloaded: {error!s:.300}") from error


def subfolders_of(patterns: list[str]) -> list[str]:
    """Those that a pattern names in full, and the top level. A checkpoint's own files cannot lead outside it."""
    return sorted({""} | {found[0] for pattern in patterns if (found := re.match(r"\w+/", pattern))})


def matches(patterns: list[str], name: str) -> bool:
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def list_matching(storage: Storage, patterns: list[str]) -> list[RemoteFile]:
    wanted = partial(matches, patterns)
    return [file for subfolder in subfolders_of(patterns) for file in storage.list_files(wanted, subfolder)]


def sync(storage: Storage, folder: Path, patterns: list[str]) -> None:
    files = list_matching(storage, patterns)
    versions = folder / ".versions"
    for subfolder in {Path(), *(Path(file.name).parent for file in files)}:
        (versions / subfolder).mkdir(parents=True, exist_ok=True)
        (folder / subfolder).mkdir(exist_ok=True)
    for path in (path for subfolder in subfolders_of(patterns) for path in folder.glob(f"{subfolder}*")):
        name = str(path.relative_to(folder))
        if path.is_file() and matches(patterns, name) and all(file.name != name for file in files):
            path.unlink(missing_ok=True)  # a file that has left must not be loaded in place of those that came

    def is_current(file: RemoteFile) -> bool:
        stamp = versions / file.name
        return (folder / file.name).exists() and stamp.exists() and stamp.read_text() == file.version

    missing = [file for file in files if not is_current(file)]
    with ProgressBar(total=sum(file.size for file in missing), desc="Downloading", unit="B", unit_scale=True) as bar:
        for file in missing:
            with wait_for(FileLock(versions / f"{file.name}.lock"), bar):
                if not is_current(file):  # another rank or replica may have been first
                    unfinished = versions / f"{file.name}.partial"
                    storage.download(file, unfinished, bar.update)
                    (versions / file.name).unlink(missing_ok=True)
                    unfinished.replace(folder / file.name)  # whoever has mapped the old file keeps it
                    (versions / file.name).write_text(file.version)


def wait_for(lock: FileLock, bar: ProgressBar) -> Any:
    """Keeps the bar alive, or a rank that waits for another's download would be taken to hang."""
    while True:
        try:
            return lock.acquire(timeout=1)
        except Timeout:
            bar.update(0)


class Bucket:
    """Credentials come from wherever the cloud's own tools find them."""

    def __init__(self, scheme: str, path: str) -> None:
        self.path = path
        with clients_lock:
            if scheme == "gs":
                self.client = gcs_client(os.environ.get("STORAGE_EMULATOR_HOST"))  # as Google's clients heed it
            else:
                endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
                self.client = s3_client(path.partition("/")[0], endpoint)

    def list_files(self, wanted: Callable[[str], bool], subfolder: str = "") -> list[RemoteFile]:
        from pyarrow import fs

        path = f"{self.path}/{subfolder}".rstrip("/")
        entries = self.client.get_file_info(fs.FileSelector(path, allow_not_found=True))
        if not (entries or subfolder):
            raise FileNotFoundError("there is nothing under that path")
        names = (subfolder + entry.base_name for entry in entries if entry.is_file)
        return [self.describe(name) for name in names if wanted(name)]

    def describe(self, name: str) -> RemoteFile:
        with self.client.open_input_stream(f"{self.path}/{name}", compression=None) as source:
            metadata = source.metadata()
        size, version = ("Content-Length", "ETag") if "ETag" in metadata else ("size", "generation")
        return RemoteFile(name, int(metadata[size]), metadata[version].decode())

    def download(self, file: RemoteFile, target: Path, progress: Progress) -> None:
        copy = self.copy_ranges if file.size > THREADS * PART_BYTES else self.copy_stream
        written = 0
        with target.open("wb") as out:
            for size in copy(file, out):
                written += size
                progress(size)
        if self.describe(file.name) != file:
            raise OSError(f"{file.name} changed during its download")
        if written != file.size:
            raise OSError(f"only {written} of the {file.size} bytes of {file.name} could be written")

    def copy_stream(self, file: RemoteFile, out: BinaryIO) -> Iterator[int]:
        """For adapters, which come while streams run: to open Google's file for ranges, pyarrow holds the GIL."""
        with self.client.open_input_stream(f"{self.path}/{file.name}", compression=None) as source:
            while part := source.read_buffer(PART_BYTES):
                yield out.write(part)

    def copy_ranges(self, file: RemoteFile, out: BinaryIO) -> Iterator[int]:
        with self.client.open_input_file(f"{self.path}/{file.name}") as source, ThreadPoolExecutor(THREADS) as threads:

            def copy(start: int) -> int:
                return os.pwrite(out.fileno(), source.read_at(min(PART_BYTES, file.size - start), start), start)

            yield from threads.map(copy, range(0, file.size, PART_BYTES))


@cache
def s3_client(bucket: str, endpoint: str | None) -> Any:
    """Shared, since making one holds the GIL until every request to S3 in the process has its answer."""
    from pyarrow import fs

    where = {"endpoint_override": endpoint} if endpoint else {"region": fs.resolve_s3_region(bucket)}
    return fs.S3FileSystem(**where, request_timeout=S3_SILENCE_S)


@cache
def gcs_client(emulator: str | None) -> Any:
    from pyarrow import fs

    options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=GCS_RETRY_S)}
    if emulator:
        scheme, _, host = emulator.rpartition("://")
        options |= {"anonymous": True, "scheme": scheme or "http", "endpoint_override": host}
    return fs.GcsFileSystem(**options)


class ModelScope:
    """Not its client's cache, which hashes all the weights again at every start."""

    def __init__(self, name: str, revision: str | None) -> None:
        from modelscope_hub import HubApi

        self.api = HubApi()
        self.name = name
        self.revision = revision or "master"

    def list_files(self, wanted: Callable[[str], bool], subfolder: str = "") -> list[RemoteFile]:
        entries = self.api.list_repo_files(self.name, "model", revision=self.revision)
        within = (entry for entry in entries if entry.path[: entry.path.rfind("/") + 1] == subfolder)
        files = (entry for entry in within if not entry.is_dir and wanted(entry.path))
        return [RemoteFile(entry.path, entry.size, entry.sha256 or str(entry.last_modified)) for entry in files]

    def download(self, file: RemoteFile, target: Path, progress: Progress) -> None:
        from modelscope_hub import ProgressCallback

        class Callback(ProgressCallback):
            def update(self, size: int) -> None:
                progress(size)

        self.api.download_repo(
            self.name,
            "model",
            revision=self.revision,
            local_dir=target.parent / "staging",
            allow_patterns=[glob.escape(file.name)],
            progress_callbacks=[Callback],
        ).joinpath(file.name).replace(target)
