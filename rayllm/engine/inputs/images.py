"""Checks a prompt's images, and gives them their tokens. Only the worker decodes their pixels."""

import re
from binascii import a2b_base64
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.engine.media import decoding
from rayllm.engine.media.config import VisionConfig
from rayllm.engine.media.families import Grid, family_of
from rayllm.engine.step import MediaItem
from rayllm.errors import RequestError, SetupError
from rayllm.validation import require

MAX_IMAGE_BYTES = 20 << 20
DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
DECODED_AT_ONCE = 1 << 20  # characters of base64, during which no other thread runs


class Picture(NamedTuple):
    data: bytes  # a file
    digest: bytes
    grid: Grid


def too_large() -> RequestError:
    return RequestError(f"An image is over the limit of {MAX_IMAGE_BYTES >> 20} MiB.", "image")


def is_url(source: Any) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def read_source(source: Any) -> bytes:
    """Takes a data URL, a file's bytes or a PIL image. A string is never a path."""
    if hasattr(source, "getpixel"):
        return decoding.encode(source)
    if isinstance(source, str) and (header := DATA_URL.match(source)):
        source = decode_base64(source, header.end())
    kinds = "must be a base64 data URL or an http(s) URL; or in Python, a PIL image or a file's bytes"
    require(not is_url(source), "image", "may be an http(s) URL only in a conversation. Give the file's bytes")
    require(isinstance(source, bytes), "image", kinds)
    if len(source) > MAX_IMAGE_BYTES:
        raise too_large()
    return source


def decode_base64(text: str, start: int) -> bytes:
    parts, rest = [], ""
    try:
        for at in range(start, len(text), DECODED_AT_ONCE):
            chunk = rest + "".join(text[at : at + DECODED_AT_ONCE].split())
            whole = len(chunk) // 4 * 4
            parts.append(a2b_base64(chunk[:whole], strict_mode=True))
            rest = chunk[whole:]
        return b"".join([*parts, a2b_base64(rest + "==")])
    except ValueError as error:
        raise RequestError(f"An image is not valid base64: {error}.", "image") from None


class ImageProcessor:
    def __init__(self, vision: VisionConfig, tokenizer: Tokenizer, max_images: int) -> None:
        self.family = family_of(vision)
        self.tokenizer = tokenizer
        self.max_images = max_images
        self.placeholder, self.marker = self.family.placeholder(self.spell), self.family.marker(self.spell)

    def spell(self, token_id: int) -> str:
        if (text := self.tokenizer.backend.id_to_token(token_id)) is None:
            raise SetupError(f"The tokenizer lacks the token {token_id}, which images need. Set language_model_only.")
        return text

    def read(self, source: Any) -> Picture:
        if isinstance(source, Picture):
            return source
        width, height = decoding.read_size(data := read_source(source))
        grid = self.family.grid(height, width)
        require(self.family.num_tokens(grid), "image", "is too thin for this model")
        return Picture(data, sha256(data).digest(), grid)

    def expand(self, prompt: str, pictures: Sequence[Picture]) -> str:
        """In the text and not in its ids, since the line breaks around an image join those beside it."""
        first, *rest = prompt.split(self.placeholder)
        self.check_count(len(rest), pictures)
        expansions = (self.family.expand(picture.grid, self.spell) for picture in pictures)
        return first + "".join(expansion + text for expansion, text in zip(expansions, rest, strict=True))

    def expand_ids(self, token_ids: list[int], pictures: Sequence[Picture]) -> list[int]:
        """Ids that are expanded already stay as they are."""
        if token_ids.count(self.family.image_token_id) == sum(self.family.num_tokens(one.grid) for one in pictures):
            return token_ids
        encode = self.tokenizer.encode
        placeholder = encode(self.placeholder, False)[-1]
        self.check_count(token_ids.count(placeholder), pictures)
        expansions = (encode(self.family.expand(picture.grid, self.spell), False) for picture in pictures)
        return [new for token in token_ids for new in (next(expansions) if token == placeholder else [token])]

    def check_count(self, placeholders: int, pictures: Sequence[Picture]) -> None:
        complaint = f"must have {self.placeholder} once for each of its {len(pictures)} images, and has {placeholders}"
        require(placeholders == len(pictures), "prompt", complaint)

    def locate(self, token_ids: list[int], pictures: Sequence[Picture], is_truncated: bool) -> list[MediaItem]:
        """From the end, since truncation takes a prompt's start. It may take whole images with it."""
        positions, items = np.flatnonzero(np.array(token_ids) == self.family.image_token_id).tolist(), []
        for data, digest, grid in reversed(pictures):
            count = self.family.num_tokens(grid)
            if len(positions) < count:
                require(is_truncated, "prompt", "has too few image tokens for its images")
                require(not positions, "truncate_prompt_tokens", "would cut an image in two")
                break
            own, positions = positions[-count:], positions[:-count]
            items.append(MediaItem(digest, own[0], own[-1] + 1, count, grid if self.family.has_mrope else None, data))
        require(not positions, "prompt", "has too many image tokens for its images")
        return items[::-1]
