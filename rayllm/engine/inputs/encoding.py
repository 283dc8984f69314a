"""Turns text into token ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.files import read_text
from rayllm.engine.inputs.images import ImageProcessor, Picture
from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.errors import RequestError, SetupError
from rayllm.validation import check_text

MAX_TEXT_TOKENS = 1 << 18  # or twice the context, if that is more
CHUNK_CHARACTERS = 1 << 16


class Encoder:
    """Its methods may be called from several threads at once."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, chat_template: str | None) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = tokenizer
        self.own_template = read_template(chat_template)
        self.template_defaults: dict[str, Any] = {}
        self.images: ImageProcessor | None = None
        self.allowed_media_domains: list[str] = []
        self.max_text_tokens = max(MAX_TEXT_TOKENS, 2 * checkpoint.max_model_len)

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{field} needs a tokenizer, and skip_tokenizer_init is set.", field)
        return self.tokenizer

    def need_images(self, count: int) -> ImageProcessor:
        if self.images is None:
            has_tower = "vision_config" in self.checkpoint.config
            why = ": it is served without its vision tower" if has_tower else ", only text"
            raise RequestError(f"This model takes no images{why}.", "image")
        if count > self.images.max_images:
            limit = f"{self.images.max_images} (limit_mm_per_prompt)"
            raise RequestError(f"The prompt has {count} images, and the limit is {limit}.", "image")
        return self.images

    def read_images(self, sources: Sequence[Any]) -> list[Picture]:
        images = self.need_images(len(sources))
        pictures = [*map(images.read, sources)]
        if (tokens := sum(images.family.num_tokens(picture.grid) for picture in pictures)) > self.max_text_tokens:
            raise too_long(self.checkpoint.max_model_len, f"its images have {tokens} tokens", "prompt")
        return pictures

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.check_length(check_text(text, "prompt"), "prompt")
        return self.need_tokenizer("prompt").encode(text, add_special_tokens)

    def check_length(self, text: str, field: str) -> None:
        """Counts a huge text in chunks. To encode it whole takes hundreds of bytes for each character."""
        limit, tokens = self.max_text_tokens, 0
        for start in range(0, len(text), CHUNK_CHARACTERS) if len(text) > limit else ():
            tokens += len(self.need_tokenizer(field).encode(text[start : start + CHUNK_CHARACTERS]))
            if tokens > limit:
                raise too_long(
                    self.checkpoint.max_model_len, f"it has over {limit} tokens, and no more are read", field
                )

    def chat_template(self, tools: list[dict[str, Any]] | None = None) -> str | None:
        """The template for a conversation with these tools, if any. The first call imports transformers."""
        if self.tokenizer is None:
            return None
        templater = self.tokenizer.templater
        return self.own_template or (templater.get_chat_template(None, tools) if templater.chat_template else None)


def too_long(context: int, detail: str, field: str) -> RequestError:
    """In the words that clients look for."""
    message = f"This model's maximum context length is {context} tokens, and the prompt is too long: {detail}."
    return RequestError(message, field, "context_length_exceeded")


def read_template(template: str | None) -> str | None:
    """Takes a template or its path. Text with no Jinja in it can only have been meant as a path."""
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return read_text(Path(template).absolute())
    except (OSError, ValueError) as error:
        raise SetupError(f"chat_template is neither a template nor a file that can be read: {error}") from None
