"""API keys: from the config, from the environment, and from a file that is reread. Only their hashes are kept."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from rayllm.errors import SetupError

logger = logging.getLogger("ray.serve.rayllm")

HASH_PREFIX = "sha256:"
HASH_PATTERN = r"^sha256:[0-9a-f]{64}$"
REREAD_S = 1.0

Scope = Literal["all", "metrics", "admin"]  # "all" is all but the routes that change a model


@dataclass(frozen=True)
class Caller:
    name: str  # for metrics and logs
    cache_salt: str | None  # keeps its prefix cache apart from the others'
    scope: Scope = "all"


class KeyEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(pattern=r"^[\w.@-]{1,100}$")
    key: str = Field(pattern=r"^\S+$")
    scope: Scope = "all"


def hash_key(key: str) -> str:
    """Takes a key, or the hash of one."""
    return key if key.startswith(HASH_PREFIX) else HASH_PREFIX + sha256(key.encode()).hexdigest()


class Keys:
    def __init__(
        self,
        keys: Sequence[str] = (),
        file: str | None = None,
        share_prefix_cache: bool = False,
        admin_keys: Sequence[str] = (),
    ) -> None:
        self.are_required = bool(keys or file or not admin_keys)  # admin keys alone guard only their own routes
        self.share_prefix_cache = share_prefix_cache
        hashes = enumerate(map(hash_key, keys), 1)
        self.fixed = {digest: Caller(f"key-{number}", self.salt(digest)) for number, digest in hashes}
        for number, digest in enumerate(map(hash_key, admin_keys), 1):
            self.fixed[digest] = Caller(f"admin-{number}", self.salt(digest), "admin")
        self.file = Path(file).expanduser() if file else None
        self.from_file: dict[str, Caller] = {}
        self.content: bytes | None = None
        self.problem: str | None = None
        self.reread_at = 0.0
        self.read_file()

    def find(self, offered: bytes) -> Caller | None:
        """The time that this takes tells of the hash, and so nothing of any key."""
        if self.file and time.monotonic() >= self.reread_at:
            self.reread()
        digest = HASH_PREFIX + sha256(offered).hexdigest()
        return self.from_file.get(digest) or self.fixed.get(digest)

    def reread(self) -> None:
        self.reread_at = time.monotonic() + REREAD_S
        try:
            self.read_file()
            self.problem = None
        except SetupError as error:
            if str(error) != self.problem:
                logger.error("%s The keys that it held before stay valid.", error)
            self.problem = str(error)

    def read_file(self) -> None:
        """An error never quotes the file, which holds keys."""
        if self.file is None:
            return
        try:
            if (content := self.file.read_bytes()) == self.content:
                return
            entries = TypeAdapter(list[KeyEntry]).validate_python(yaml.load(content, yaml.BaseLoader))
        except OSError as error:
            raise SetupError(f"api_keys_file cannot be read on the ingress's node: {error}.") from None
        except (yaml.YAMLError, ValidationError) as error:
            raise SetupError(
                f"api_keys_file {self.file} must be a YAML list of {{name: NAME, key: KEY}}, with an optional "
                f"`scope` of metrics or admin{place_of(error)}."
            ) from None
        self.content = content
        self.from_file = {hash_key(one.key): Caller(one.name, self.salt(one.name), one.scope) for one in entries}

    def salt(self, identity: str) -> str | None:
        return None if self.share_prefix_cache else identity


def place_of(error: Exception) -> str:
    if isinstance(error, ValidationError) and (path := error.errors()[0]["loc"]):
        return f"; see entry {int(path[0]) + 1}"
    mark = getattr(error, "problem_mark", None)
    return f"; see line {mark.line + 1}" if mark else ""
