"""The images of a conversation, from a message's parts to the template's.

In between, each is a tag in its message's text, so that whatever reshapes a history carries it along.
"""

import re
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

from rayllm.chat.history import Messages
from rayllm.chat.parts import Json
from rayllm.engine.inputs.encoding import Encoder
from rayllm.engine.inputs.image_urls import Downloader
from rayllm.engine.inputs.images import is_url

TAG_PREFIX = f"<image {token_hex(16)} "  # which no client can guess, and so none can type
TAG = re.compile(f"({TAG_PREFIX}[0-9a-f]+>)")
IMAGE_KEYS = {  # by a part's type
    "image_url": ["image_url"],
    "input_image": ["image_url"],
    "image_pil": ["image_pil"],
    "image": ["image", "url"],
}


@dataclass(eq=False)
class ImagePart:
    source: Any  # a URL, until `download` replaces it; or whatever `read_source` takes
    tag: str = field(default_factory=lambda: f"{TAG_PREFIX}{token_hex(8)}>")


class Content(str):
    """A message's text, with a tag for each of its images."""

    images: tuple[ImagePart, ...] = ()


def images_in(text: str) -> tuple[ImagePart, ...]:
    return text.images if isinstance(text, Content) else ()


def read_image_part(part: Any) -> ImagePart | None:
    """In the shape of OpenAI's chat or Responses, of vLLM, or of transformers."""
    if not (isinstance(part, dict) and isinstance(kind := part.get("type"), str) and kind in IMAGE_KEYS):
        return None
    source = next((part[key] for key in IMAGE_KEYS[kind] if part.get(key) is not None), None)
    return ImagePart(source.get("url") if isinstance(source, dict) else source)


def join_content(parts: list[str | ImagePart]) -> str:
    """A line break goes between two texts. The template says what stands around an image."""
    pieces = []
    for before, part in zip([None, *parts], parts, strict=False):
        pieces.append("\n" * isinstance(before, str) + part if isinstance(part, str) else part.tag)
    images = tuple(one for part in parts for one in (images_in(part) if isinstance(part, str) else [part]))
    if not images:
        return "".join(pieces)
    content = Content("".join(pieces))
    content.images = images
    return content


async def download(images: list[ImagePart], encoder: Encoder) -> None:
    """On the event loop, so that a slow host holds no thread."""
    if remote := [image for image in images if is_url(image.source)]:
        encoder.need_images(len(images))
        urls = [*dict.fromkeys(image.source for image in remote)]
        files = dict(zip(urls, await Downloader(encoder.allowed_media_domains).fetch_all(urls), strict=True))
        for image in remote:
            image.source = files[image.source]


def place_images(messages: Messages, marker: str, as_parts: bool) -> tuple[Messages, list[str]]:
    """Gives the messages for the template, and the tags in their order.

    Many templates take an image part only from the user, so elsewhere the text gets what they write for one.
    """
    tags: list[str] = []

    def parts_of(text: str) -> list[Json]:
        pieces = enumerate(TAG.split(text))
        return [{"type": "image"} if number % 2 else {"type": "text", "text": one} for number, one in pieces if one]

    def placed(message: Json) -> Json:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not (own := [tag for part in parts for tag in TAG.findall(part.get("text", ""))]):
            return message
        tags.extend(own)
        if as_parts and message["role"] == "user":
            return message | {"content": [new for part in parts for new in parts_of(part["text"])]}
        marked = [
            part | {"text": marker.join(TAG.split(part["text"])[::2])} if "text" in part else part for part in parts
        ]
        return message | {"content": marked[0]["text"] if isinstance(content, str) else marked}

    return [*map(placed, messages)], tags
