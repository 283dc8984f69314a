"""API keys: from the config, from the environment, and from a file that is reread. Only their hashes are kept."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from rayllm.errors import SetupError
from rayllm.strict_yaml import TextLoader

logger = logging.getLogger("ray.serve.rayllm")

HASH_PREFIX = "sha256:"
HASH_PATTERN = r"^sha256:[0-9a-fA-F]{64}$"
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
    key: str = Field(pattern=r"^[!-~]+$")  # what a header carries unchanged
    scope: Scope = "all"


def hash_key(key: str) -> str:
    """Takes a key, or the hash of one."""
    if not key:
        raise SetupError("An API key is empty. Is the variable that should hold it set?")
    if not key.startswith(HASH_PREFIX):
        return HASH_PREFIX + sha256(key.encode()).hexdigest()
    if not re.fullmatch(HASH_PATTERN, key):
        raise SetupError(f"An API key that begins with {HASH_PREFIX} must go on with just 64 hexadecimal digits.")
    return key.lower()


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
            listed = yaml.load(content, TextLoader)
            # A file of comments revokes every key. An empty one may be about to be written.
            entries = TypeAdapter(list[KeyEntry]).validate_python([] if listed is None and content else listed)
        except OSError as error:
            raise SetupError(f"api_keys_file cannot be read on the ingress's node: {error}.") from None
        except (yaml.YAMLError, ValidationError) as error:
            raise SetupError(
                f"api_keys_file {self.file} must be a YAML list of {{name: NAME, key: KEY}}, with an optional "
                f"`scope` of metrics or admin{place_of(error)}."
            ) from None
        self.from_file, self.content = self.callers_of(entries), content

    def callers_of(self, entries: list[KeyEntry]) -> dict[str, Caller]:
        callers: dict[str, Caller] = {}
        for number, entry in enumerate(entries, 1):
            caller, place = Caller(entry.name, self.salt(entry.name), entry.scope), f"Entry {number} of {self.file}"
            try:
                earlier = callers.setdefault(hash_key(entry.key), caller)
            except SetupError as error:
                raise SetupError(f"{place}: {error}") from None
            if earlier != caller:
                raise SetupError(f"{place} repeats the key of {earlier.name}, with another name or scope.")
        return callers

    def salt(self, identity: str) -> str | None:
        return None if self.share_prefix_cache else identity


def place_of(error: Exception) -> str:
    if isinstance(error, ValidationError) and (path := error.errors()[0]["loc"]):
        field = f"the {path[1]} of " if path[1:] and path[1] in KeyEntry.model_fields else ""
        return f"; see {field}entry {int(path[0]) + 1}"
    mark = getattr(error, "problem_mark", None)
    return f"; see line {mark.line + 1}" if mark else ""
