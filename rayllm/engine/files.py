"""Reads a model's files as people save them. No torch."""

import json
from pathlib import Path
from typing import Any

from rayllm.errors import SetupError

LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def read_text(path: Path) -> str:
    """In UTF-8, or in whichever Unicode a byte-order mark names."""
    data = refuse_lfs_pointer(path).read_bytes()
    return data.decode(json.detect_encoding(data))


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        values = json.loads(read_text(path))
    except SetupError:
        raise
    except (OSError, ValueError) as error:
        raise SetupError(f"{path.absolute()} cannot be read as JSON: {error}") from error
    if not isinstance(values, kind):
        raise SetupError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}.")
    return values


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def refuse_lfs_pointer(path: Path) -> Path:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise SetupError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return path
