"""Turns text or a conversation into token ids."""

from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.files import read_text
from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.errors import RequestError, SetupError
from rayllm.validation import check_text, is_list, require

MAX_TEXT_TOKENS = 1 << 18  # or twice the context, if that is more
PIECE_CHARACTERS = 1 << 16


class Encoder:
    """Its methods may be called from several threads at once."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, chat_template: str | None) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = tokenizer
        self.own_template = read_template(chat_template)
        self.max_text_tokens = max(MAX_TEXT_TOKENS, 2 * checkpoint.max_model_len)

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{field} needs a tokenizer, and skip_tokenizer_init is set.", field)
        return self.tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.check_length(check_text(text, "prompt"), "prompt")
        return self.need_tokenizer("prompt").encode(text, add_special_tokens)

    def check_length(self, text: str, field: str) -> None:
        """Counts a huge text in pieces. To encode it whole takes hundreds of bytes for each character."""
        most, tokens = self.max_text_tokens, 0
        for start in range(0, len(text), PIECE_CHARACTERS) if len(text) > most else ():
            tokens += len(self.need_tokenizer(field).encode(text[start : start + PIECE_CHARACTERS]))
            if tokens > most:
                raise too_long(self.checkpoint.max_model_len, f"it has over {most} tokens, and no more are read", field)

    def chat_template(self, tools: list[dict[str, Any]] | None = None) -> str | None:
        """The template that `encode_chat` uses, if there is one. The first call imports transformers."""
        if self.tokenizer is None:
            return None
        templater = self.tokenizer.templater
        return self.own_template or (templater.get_chat_template(None, tools) if templater.chat_template else None)

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[int]:
        """Only the template adds special tokens. Any that are typed in a message stay text."""
        templater = self.need_tokenizer("messages").templater
        template = chat_template or self.chat_template(tools)
        require(template, "messages", "need a chat template, and this model has none: set chat_template")
        valid = is_list(messages) and messages and all(isinstance(message, dict) for message in messages)
        require(valid, "messages", "must be a list of one message or more")
        options = {
            "tools": tools or None,
            "chat_template": template,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        variables = chat_template_kwargs or {}
        taken = variables.keys() & signature(templater.apply_chat_template).parameters.keys() - {"documents"}
        require(not taken, "chat_template_kwargs", f"cannot set {', '.join(sorted(taken))}")
        render = partial(templater.apply_chat_template, messages, **options, **variables)
        try:
            self.check_length(render(tokenize=False), "messages")  # first, since tokenizing costs far more
            return render(sanitize_control_tokens=True, return_dict=False)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from error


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
