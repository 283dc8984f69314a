"""A model's chat template, with what probing has found out about it."""

import logging
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any
from weakref import WeakKeyDictionary

from rayllm.chat import history, probe
from rayllm.chat.escaping import Escaper
from rayllm.chat.format import ANNOUNCED, GUESSES, HARMONY, HERMES, ReplyFormat
from rayllm.chat.history import Messages
from rayllm.chat.parts import Json
from rayllm.chat.repairs import FOR_CALLS, FOR_TURNS, TOOL_LOOP, Repair, Repairs, has_own_calls
from rayllm.engine.inputs.encoding import Encoder
from rayllm.engine.inputs.tokenizer import Tokenizer, end_of_text_ids
from rayllm.errors import RequestError
from rayllm.validation import require

logger = logging.getLogger("ray.serve.rayllm")

# A template's variable, with its values for thinking and for not thinking.
SWITCHES: list[tuple[str, Any, Any]] = [
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_budget", -1, 0),
]
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
PROBE_TOOLS = [tool.for_template() for tool in probe.TOOLS]


class ChatTemplate:
    """Any thread may use it. Making one renders some dozens of small conversations."""

    def __init__(self, tokenizer: Tokenizer, source: str, end_token_ids: tuple[int, ...]) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.end_token_ids = end_token_ids
        self.added = {token.content: number for number, token in tokenizer.backend.get_added_tokens_decoder().items()}
        self.reserved = signature(tokenizer.templater.apply_chat_template).parameters.keys() - {"documents"}
        self.problem: str | None = None  # why tool calling may not work as the model was taught
        self.lists_tools = probe.NAMES[0] in self.try_render([probe.user()], tools=PROBE_TOOLS)
        self.probe_tools = PROBE_TOOLS if self.lists_tools else None
        self.defaults: Json = {}  # the operator's, for what a request leaves unset
        self.image_marker, self.takes_image_parts = "", False
        self.switches = self.find_switches()
        self.efforts = self.find_efforts()
        self.repairs = Repairs(self.render_probe)
        self.repairs.choose(FOR_CALLS)
        self.format = self.find_format()
        self.repairs.choose(FOR_TURNS)
        markers = "\0".join(self.format.markers())
        self.marker_token_ids = [number for token, number in self.added.items() if token.strip() and token in markers]
        control = (
            token
            for token, number in self.added.items()
            if number in tokenizer.special_ids or (token.strip() and (token in source or token in markers))
        )
        self.escaper = Escaper(tokenizer, frozenset(control))

    def render(self, messages: Messages, tools: list[Json] | None, prompt: bool = True, **variables: Any) -> str:
        messages = [*map(history.with_reasoning_keys, messages)]
        options = {"chat_template": self.source, "add_generation_prompt": prompt, "tokenize": False}
        try:
            text: str = self.tokenizer.templater.apply_chat_template(messages, tools=tools, **options, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template refused these messages: {error!s:.500}", "messages") from error
        return text

    def writes_image_parts(self, placeholder: str) -> bool:
        parts = [{"type": "image"}, {"type": "text", "text": "Zquestion"}]
        return self.try_render([{"role": "user", "content": parts}], tools=None).count(placeholder) == 1

    def try_render(self, messages: Messages, prompt: bool = True, *, tools: Any, **variables: Any) -> str:
        with suppress(RequestError):
            return self.render(messages, tools, prompt, **variables)
        return ""

    def render_probe(self, messages: Messages, prompt: bool = True, **variables: Any) -> str:
        return self.try_render(messages, prompt, tools=self.probe_tools, **variables)

    def render_repaired(self, messages: Messages, prompt: bool = True, **variables: Any) -> str:
        return self.render_probe(self.repairs.apply(messages, every=True), prompt, **variables)

    def find_switches(self) -> dict[bool, Json]:
        """The variables that turn thinking on, and those that turn it off."""
        switches: dict[bool, Json] = {True: {}, False: {}}
        for name, on, off in SWITCHES:
            if name in self.source and name not in switches[True]:
                prompts = {
                    tuple(
                        self.try_render([probe.user()], tools=tools, **{name: value})
                        for tools in (None, self.probe_tools)
                    )
                    for value in (on, off)
                }
                if len(prompts) == 2 and all(map(any, prompts)):
                    switches[True][name], switches[False][name] = on, off
        return switches

    def find_efforts(self) -> list[str]:
        """The values of `reasoning_effort` that the template takes."""
        if "reasoning_effort" not in self.source:
            return []
        render = partial(self.render_probe, [probe.user()], **self.switches[True])
        if "zeffort" in render(reasoning_effort="zeffort"):  # it writes whatever it is given
            return ["low", "medium", "high"]
        return [effort for effort in EFFORTS if render(reasoning_effort=effort)]

    def find_format(self) -> ReplyFormat:
        """Also settles where the tools are described, and how past calls are written."""
        format = ReplyFormat((HERMES,), reasons="</think>" in self.source)
        if tags := self.declared("reasoning_content", "text"):
            format = replace(format, think_start=tags[0], think_end=tags[1], reasons=True)
        format = probe.probe_reasoning(partial(self.render_repaired, **self.switches[True]), format)
        if format is HARMONY:
            return format
        end_tokens = [token for token, number in self.added.items() if number in self.end_token_ids]
        turns = probe.Turns(self.render_repaired, format, end_tokens)
        format = probe.probe_wrappers(turns)
        if native := probe.probe_calls(turns, format):
            self.repairs.choose([Repair(history.results_as_user_text, TOOL_LOOP)])
            return native
        tool_loop = self.render_repaired(TOOL_LOOP)
        if self.lists_tools and tool_loop and "Zvaluea" not in tool_loop:
            return self.guess_calls(format)
        if self.lists_tools:
            self.problem = (
                "its chat template writes tool calls in a format that could not be worked out. "
                "Requests with tools get a generic prompt that asks for <tool_call> and JSON"
            )
        self.lists_tools = False
        as_text = history.results_as_user_text, partial(history.calls_as_text, HERMES)
        self.repairs.chosen += [Repair(change, TOOL_LOOP) for change in as_text]
        return format

    def guess_calls(self, format: ReplyFormat) -> ReplyFormat:
        """For a template that lists the tools, and leaves the calls to the text of the assistant's turns."""
        prompt = self.render_probe([probe.user()])
        tags = [tag for known in (prompt, self.added) for tag in ANNOUNCED if tag in known]
        calls = (ANNOUNCED[tags[0]],) if tags else GUESSES
        if declared := self.declared("tool_calls", "json"):
            calls = (replace(HERMES, start=declared[0] + '\n{"name": "', end=("}\n" + declared[1],)),)
        if calls is GUESSES:
            self.problem = (
                "its chat template lists tools, but does not show how a call is written. "
                "Calls are read as JSON, with or without <tool_call>, or as Python"
            )
        as_text = partial(history.calls_as_text, calls[0]), history.results_as_user_text
        self.repairs.choose(Repair(change, TOOL_LOOP, has_own_calls) for change in as_text)
        return replace(format, calls=calls)

    def declared(self, field: str, content: str) -> tuple[str, str] | None:
        """The tags that the checkpoint's `response_template` gives a field. A pattern there would give no grammar."""
        with suppress(KeyError, TypeError):
            given = self.tokenizer.config["response_template"]["fields"][field]
            if (
                given.get("content", "text") == content
                and isinstance(given["open"], str)
                and isinstance(given["close"], str)
            ):
                return given["open"], given["close"]
        return None

    def variables(self, thinking: bool | None, effort: str | None, given: Json) -> Json:
        """What the request gives in `chat_template_kwargs` wins."""
        taken = given.keys() & self.reserved
        require(not taken, "chat_template_kwargs", f"cannot set {', '.join(sorted(taken))}")
        variables = {} if thinking is None else dict(self.switches[thinking])
        if thinking and effort in EFFORTS and self.efforts:
            distance = {level: abs(EFFORTS.index(level) - EFFORTS.index(effort)) for level in reversed(self.efforts)}
            variables["reasoning_effort"] = min(distance, key=distance.__getitem__)
        return self.defaults | variables | self.escaper.escape(given)


probed: WeakKeyDictionary[Encoder, dict[str, ChatTemplate]] = WeakKeyDictionary()
probing = threading.Lock()


def chat_template(encoder: Encoder, has_tools: bool, source: str | None = None) -> ChatTemplate:
    """A model may have a second template, for conversations with tools."""
    tokenizer = encoder.need_tokenizer("messages")
    source = source or encoder.chat_template(PROBE_TOOLS if has_tools else None)
    if not source:
        raise RequestError("messages need a chat template, and this model has none: set chat_template.", "messages")
    with probing:
        templates = probed.setdefault(encoder, {})
        if source not in templates:
            templates[source] = ChatTemplate(tokenizer, source, end_of_text_ids(encoder.checkpoint, tokenizer))
            if images := encoder.images:
                templates[source].image_marker = images.marker
                templates[source].takes_image_parts = templates[source].writes_image_parts(images.placeholder)
            templates[source].defaults = encoder.template_defaults
            if problem := templates[source].problem:
                logger.warning("Tool calling with %s: %s.", encoder.checkpoint.name, problem)
        return templates[source]


def describe_tool_calling(encoder: Encoder) -> str:
    """Probes the model's templates, which takes seconds the first time, and says in a line what it found."""
    if pooling := encoder.checkpoint.pooling:
        return f"none, as it is {pooling.noun}"
    if not encoder.chat_template(PROBE_TOOLS):
        return "none, as there is no chat template"
    if encoder.chat_template():
        chat_template(encoder, has_tools=False)
    template = chat_template(encoder, has_tools=True)
    example = template.format.calls[0].spell([{"name": "NAME", "arguments": {"KEY": "VALUE"}}])
    prompt = "the template's own prompt" if template.lists_tools else "a generic prompt"
    return f"warning: {template.problem}" if template.problem else f"{example!r}, with {prompt}"
