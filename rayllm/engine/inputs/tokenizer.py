"""A model's tokenizer, as `tokenizer.json` defines it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint, checked
from rayllm.engine.download import fetch
from rayllm.engine.files import read_json, read_text, refuse_lfs_pointer
from rayllm.engine.inputs.tokenizer_conversion import from_qwen_tiktoken, from_sentencepiece
from rayllm.errors import SetupError

FILES = ["config.json", "*token*.json", "tokenizer.model", "*.tiktoken", "vocab.*", "merges.txt", "*chat_template*"]
FILES += ["additional_chat_templates/*.jinja"]
TEXT_FILES = ["config.json", "*token*.json", "chat_template.*", "additional_chat_templates/*.jinja"]
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

# Byte-level vocabularies spell a visible byte as itself, and number the other bytes from U+0100.
VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN_BYTES = dict(enumerate((byte for byte in range(256) if byte not in VISIBLE_BYTES), 0x100))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config = folder / "tokenizer_config.json"
        self.config = read_json(config) if config.exists() else {}
        checked(self.config.get("model_max_length") or 1, "model_max_length", int | float, least=-1)
        self.backend = read_backend(folder, self.config)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.token_text = cache(self.spell)
        self.is_whole = cache(self.decodes_alone)
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(number for number, token in added.items() if token.special)

    @cached_property
    def templater(self) -> Any:
        """The same tokenizer in transformers, which renders chat templates. The import takes seconds."""
        try:
            return self.read_templater()
        except ValueError as error:
            raise SetupError(f"The tokenizer's files in {self.folder} cannot be read: {error}") from error

    def read_templater(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        # AutoTokenizer rebuilds the pipeline from a class, and can disagree with the file.
        if (self.folder / "tokenizer.json").exists():
            with plain_utf8_copy(self.folder) as copy:
                templater = PreTrainedTokenizerFast.from_pretrained(copy)
            templater.name_or_path = str(self.folder)
            older, newer = self.folder / "chat_template.json", self.folder / "chat_template.jinja"
            if older.exists() and not newer.exists():  # the processor's, which knows images
                templater.chat_template = read_json(older).get("chat_template") or templater.chat_template
            return templater
        template = self.folder / "chat_template.jinja"
        return PreTrainedTokenizerFast(
            tokenizer_object=self.backend,
            chat_template=read_text(template) if template.exists() else self.config.get("chat_template"),
            **{name: self.special_token(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, this lets other threads run meanwhile.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def special_token(self, name: str) -> str | None:
        """The text that the tokenizer's settings give for `eos_token`, `bos_token` or `pad_token`."""
        token = self.config.get(name)
        return token["content"] if isinstance(token, dict) else token

    def spell(self, token_id: int) -> str:
        """A token's text within a sentence. `token_text` is this with a cache."""
        # Some decoders strip a leading space from the first token, so take the second of a pair.
        once = self.decode([token_id])
        return once if REPLACEMENT in once else self.decode([token_id] * 2)[len(once) :]

    def decodes_alone(self, token_id: int) -> bool:
        """Whether a token has text, and no part of a character. `is_whole` is this with a cache."""
        text = self.decode([token_id])
        return bool(text) and REPLACEMENT not in text

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes, which may be only part of a character."""
        text = self.token_text(token_id)
        name = self.backend.id_to_token(token_id) or ""
        if REPLACEMENT not in text or REPLACEMENT in name:
            return text.encode()
        if byte := re.fullmatch("<0x(..)>", name):
            return bytes.fromhex(byte[1])
        return name.translate(HIDDEN_BYTES).encode("latin-1")


def load_tokenizer(model: str, settings: EngineConfig) -> Tokenizer | None:
    """Gives None if `skip_tokenizer_init` is set."""
    if settings.skip_tokenizer_init:
        return None
    name = settings.tokenizer or model
    revision = settings.tokenizer_revision or (None if settings.tokenizer else settings.revision)
    folder = fetch(name, FILES, revision, settings.download_dir, settings.hf_token)
    try:
        return Tokenizer(folder)
    except SetupError:
        raise
    except ImportError as error:
        raise SetupError(f"The tokenizer of {name} must be converted. Run: pip install 'rayllm[tokenizers]'") from error
    except Exception as error:  # `tokenizers` raises no narrower class
        raise SetupError(
            f"The tokenizer of {name} cannot be loaded: {error}. Name another with `tokenizer`, "
            "or set `skip_tokenizer_init` to serve token ids alone."
        ) from error


def read_backend(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    if (folder / "tokenizer.model").exists():
        return from_sentencepiece(refuse_lfs_pointer(folder / "tokenizer.model"), config)
    if (folder / "qwen.tiktoken").exists():
        return from_qwen_tiktoken(refuse_lfs_pointer(folder / "qwen.tiktoken"))
    if not any((folder / name).exists() for name in ("vocab.json", "vocab.txt")):
        raise FileNotFoundError(f"there is no tokenizer.json in {folder}")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer


@contextmanager
def plain_utf8_copy(folder: Path) -> Iterator[Path]:
    """For transformers, which refuses a byte-order mark in JSON, and puts a template's into every prompt."""
    with TemporaryDirectory() as scratch:
        for path in (path for pattern in TEXT_FILES for path in folder.glob(pattern)):
            copy = scratch / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(read_text(path).encode())
        yield Path(scratch)


def end_of_text_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """The model's EOS ids and the tokenizer's, which is often the one that ends a chat turn."""
    name = tokenizer and tokenizer.special_token("eos_token")
    own = tokenizer.backend.token_to_id(name) if tokenizer and name else None
    token_ids = dict.fromkeys([*checkpoint.eos_token_ids, own])
    return tuple(token for token in token_ids if token is not None and 0 <= token < checkpoint.vocab_size)
