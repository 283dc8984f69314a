"""A conversation made ready for the engine: its prompt, its parameters, and a reader for each reply."""

from dataclasses import replace as with_fields

from msgspec.structs import replace

from rayllm.chat.conversation import Conversation
from rayllm.chat.grammar import ReplyGrammar
from rayllm.chat.reader import Reader
from rayllm.engine.inputs.encoding import Encoder
from rayllm.engine.inputs.grammar import KINDS, compile_grammar, constraints_of
from rayllm.engine.params import ReplyMarkers, SamplingParams
from rayllm.errors import RequestError

NO_CONSTRAINT = dict.fromkeys([*(f"guided_{kind}" for kind in KINDS), "structured_outputs", "guided_decoding"])


def check(grammar: str) -> None:
    """The engine checks it too, and finds the result remembered. It would blame a field that the client never set."""
    try:
        compile_grammar(SamplingParams(guided_grammar=grammar))
    except RequestError as error:
        raise RequestError(str(error).replace("guided_grammar", "tools", 1), "tools") from None


class ChatRequest:
    """Making one takes time, so a server does it in a thread."""

    def __init__(self, encoder: Encoder, conversation: Conversation, params: SamplingParams) -> None:
        if params.thinking_token_budget == 0:
            conversation = with_fields(conversation, thinking=False)
        self.tools = conversation.callable_tools()
        self.prompt = prompt = conversation.encode(encoder)
        template = prompt.template
        forced = conversation.tool_choice == "required"
        self.bound = forced or bool(constraints_of(params))
        self.may_think = not self.bound or (template.format.reasons if prompt.thinking is None else prompt.thinking)
        markers = ReplyMarkers(
            think_start=template.format.think_start.strip() if self.may_think else "",
            think_end=template.format.think_end.strip(),
            thinking=bool(prompt.thinking),
            closing_token_ids=template.escaper.encode_following(template.format.think_end.rstrip()),
            kept_token_ids=template.marker_token_ids,
        )
        grammar = self.grammar(params, forced, conversation.parallel_calls)
        if grammar and self.tools:
            check(grammar)
        self.params = replace(
            params, reply_markers=markers, **(NO_CONSTRAINT | {"guided_grammar": grammar} if grammar else {})
        )

    def grammar(self, params: SamplingParams, forced: bool, parallel: bool) -> str | None:
        """None if the request's own constraint, or none, is all that it needs."""
        wrapped = self.prompt.template.format.answer_start and not self.prompt.answering
        if not (self.tools or (self.bound and (self.may_think or wrapped))):
            return None
        if params.ignore_eos and not self.bound:  # a grammar would bring the end of the text back
            return None
        answer = None if forced else compile_grammar(params)  # a forced call leaves no text to bind
        try:
            grammar = ReplyGrammar(self.prompt, self.tools, forced, parallel)
            return grammar.bound(answer, self.may_think) if self.bound else grammar.free()
        except (TypeError, AttributeError, RecursionError) as error:
            raise RequestError(f"tools cannot be enforced, as a schema is not valid: {error}.", "tools") from None

    def reader(self) -> Reader:
        thinking = self.prompt.thinking or (None if self.may_think else False)
        return Reader(self.prompt.template.format, self.tools, thinking, structured=self.bound)
