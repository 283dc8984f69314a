"""The one request that every chat dialect, and `LLM.chat`, is translated to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rayllm.chat.format import CallFormat, to_json
from rayllm.chat.history import Messages, paragraphs, system
from rayllm.chat.images import ImagePart, place_images
from rayllm.chat.markers import NAME, SLOTS, TAG
from rayllm.chat.parts import Json
from rayllm.chat.template import ChatTemplate, chat_template
from rayllm.chat.tools import Tool
from rayllm.engine.inputs.encoding import Encoder
from rayllm.engine.inputs.images import Picture
from rayllm.errors import RequestError
from rayllm.validation import require

MAX_MESSAGES = 10_000
MAX_TOOLS = 256
MAX_DEFERRED_TOOLS = 2048

GENERIC_PROMPT = "You can call these functions:\n{tools}\nTo call one, write:\n{example}"
EXAMPLE = {"name": "the function's name", "arguments": {"an argument's name": "its value"}}


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    template: ChatTemplate
    thinking: bool | None  # True if it opens the thought, False if it rules one out, None if the model chooses
    answering: bool = False  # whether it ends within the answer
    pictures: Sequence[Picture] = ()


@dataclass
class Conversation:
    messages: Messages  # as chat templates take them
    tools: list[Tool] = field(default_factory=list)
    tool_choice: str = "auto"  # or "none" or "required"
    allowed_tools: list[str] | None = None  # the only ones that may be called
    parallel_calls: bool = True
    thinking: bool | None = None  # None leaves it to the template
    effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Json = field(default_factory=dict)
    template_source: str | None = None
    images: list[ImagePart] = field(default_factory=list)  # whose tags are in the messages
    placed_tags: list[str] = field(default_factory=list, init=False)  # in the order of the latest rendering

    def __post_init__(self) -> None:
        require(0 < len(self.messages) <= MAX_MESSAGES, "messages", f"must be from 1 to {MAX_MESSAGES}")
        fits = len(self.listed_tools()) <= MAX_TOOLS and len(self.tools) <= MAX_TOOLS + MAX_DEFERRED_TOOLS
        require(fits, "tools", f"must be at most {MAX_TOOLS}, and {MAX_DEFERRED_TOOLS} that are deferred")
        for tool in self.tools:
            valid = re.fullmatch(SLOTS[NAME], tool.name)
            require(valid, "tools", f"cannot have the name {tool.name!r:.300}: use letters, digits, _ and -")
        if self.effort and self.thinking is None:
            self.thinking = self.effort != "none"

    def listed_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else [tool for tool in self.tools if not tool.deferred]

    def callable_tools(self) -> dict[str, Tool]:
        tools = {tool.name: tool for tool in self.tools if self.tool_choice != "none"}
        names = tools.keys() if self.allowed_tools is None else self.allowed_tools
        known = tools.keys() >= set(names) and (names or self.tool_choice != "required")
        require(known, "tool_choice", "calls for a tool that is not among the tools that the client runs")
        return {name: tools[name] for name in names}

    def encode(self, encoder: Encoder) -> Prompt:
        """Only the template writes control tokens. Any that are typed in a message or a tool stay text."""
        template = chat_template(encoder, bool(self.listed_tools()), self.template_source)
        for message in self.messages:  # first, since escaping and rendering a huge text take long
            encoder.check_length(message["content"], "messages")
        images = encoder.need_images(len(self.images)) if self.images else None
        text, thinking, answering = self.render(template)
        pictures = []
        if images:
            sources = {image.tag: image.source for image in self.images}
            is_whole = text.count(images.placeholder) == len(self.placed_tags) == len(sources)
            require(is_whole, "messages", "have an image where this model's chat template does not show it")
            pictures = encoder.read_images([*map(sources.__getitem__, self.placed_tags)])
            text = images.expand(text, pictures)
        encoder.check_length(text, "messages")
        return Prompt(
            leading_tokens(encoder, text) + template.escaper.encode(text), template, thinking, answering, pictures
        )

    def render(self, template: ChatTemplate) -> tuple[str, bool | None, bool]:
        format, last = template.format, self.messages[-1]
        end = format.think_end.strip()
        prefill = self.prefilled_thought(template)
        if self.continue_final_message and prefill is None:
            prompt = self.render_messages(template, self.messages, False, continue_final_message=True)
            before = prompt.rstrip().removesuffix(template.escaper.escape(last["content"]).strip())
            opened = format.opens_thought(before)
            return prompt, opened, not opened
        if prefill:
            prompt = format.without_thought(self.render_messages(template, self.messages[:-1], True)) + prefill
            return prompt, end not in prefill, bool(prefill.partition(end)[2].strip())
        messages = self.messages if prefill is None else self.messages[:-1]
        prompt = self.render_messages(template, messages, self.add_generation_prompt or prefill is not None)
        opened, closed = format.opens_thought(prompt), format.closes_thought(prompt)
        if self.thinking is False and not template.switches[False].keys() & self.template_variables.keys():
            # A template with no switch gets an empty thought.
            if format.reasons and not (closed or opened or template.switches[False]):
                prompt, opened = prompt + format.think_start, True
            return prompt + format.think_end * opened, False, False
        return prompt, opened or (False if closed else None), False

    def prefilled_thought(self, template: ChatTemplate) -> str | None:
        """The text of a last turn that is to be continued, if it has a thought or is empty."""
        last, format = self.messages[-1], template.format
        if not (self.continue_final_message and last["role"] == "assistant" and len(self.messages) > 1):
            return None
        content = escape_all_but(template, last["content"], format.think_start.strip(), format.think_end.strip())
        if thought := last.get("reasoning_content"):
            answer = format.think_end + format.answer_start + content if content else ""
            return format.think_start + template.escaper.escape(thought) + answer
        if not content or content.lstrip().startswith(format.think_start.strip()):
            return content
        return format.think_start + content if format.think_end.strip() in content else None

    def render_messages(self, template: ChatTemplate, messages: Messages, prompt: bool, **options: Any) -> str:
        messages = [escape_message(template, message) for message in messages]
        variables = template.variables(self.thinking, self.effort, self.template_variables) | options

        def tools(simplify: bool = False) -> list[Json]:
            return [template.escaper.escape(tool.for_template(simplify)) for tool in self.listed_tools()]

        lists_tools = self.listed_tools() and template.lists_tools
        if not lists_tools:
            messages = with_generic_prompt(messages, tools(), template.format.calls[0])
        messages = template.repairs.apply(messages)
        if self.images:
            messages, self.placed_tags = place_images(messages, template.image_marker, template.takes_image_parts)
        if not lists_tools:
            return template.render(messages, None, prompt, **variables)
        try:
            return template.render(messages, tools(), prompt, **variables)
        except RequestError:
            return template.render(messages, tools(simplify=True), prompt, **variables)


def leading_tokens(encoder: Encoder, text: str) -> list[int]:
    """A multimodal template may leave BOS to transformers' processor, as LLaVA's does."""
    if "vision_config" not in encoder.checkpoint.config:
        return []
    tokenizer = encoder.need_tokenizer("messages")
    bos = tokenizer.special_token("bos_token")
    return [] if bos and text.startswith(bos) else tokenizer.encode("")


def escape_message(template: ChatTemplate, message: Json) -> Json:
    """Templates look for a thought's tags in the assistant's own past text, so there they stay."""
    if message["role"] != "assistant":
        return template.escaper.escape(message)
    tags = filter(TAG.fullmatch, (template.format.think_start.strip(), template.format.think_end.strip()))
    content = escape_all_but(template, message["content"], *tags)
    return template.escaper.escape(message | {"content": ""}) | {"content": content}


def escape_all_but(template: ChatTemplate, text: str, *markers: str) -> str:
    parts = re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", text)
    parts[::2] = map(template.escaper.escape, parts[::2])
    return "".join(parts)


def with_generic_prompt(messages: Messages, tools: list[Json], format: CallFormat) -> Messages:
    """For a template with no place for tools."""
    if not tools:
        return messages
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    prompt, (first, *rest) = GENERIC_PROMPT.format(tools=listed, example=format.spell([EXAMPLE])), messages
    if first["role"] != "system":
        return [system(prompt), *messages]
    return [first | {"content": paragraphs(prompt, first["content"])}, *rest]
