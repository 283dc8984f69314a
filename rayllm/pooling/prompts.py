"""Turns texts, and pairs of a query and a document, into prompts that fit the model."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from rayllm.chat.escaping import Escaper
from rayllm.engine.inputs.encoding import Encoder, too_long
from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.engine.params import Segments
from rayllm.errors import RequestError
from rayllm.pooling.params import PoolingParams
from rayllm.validation import check_text, check_token_ids, is_list, require

BATCH_TEXTS, BATCH_CHARACTERS = 128, 1 << 18  # that are tokenized at once, on all cores


class PoolingPrompt(NamedTuple):
    token_ids: list[int]
    segments: Segments = Segments()


class Layout(NamedTuple):
    """The special tokens that a tokenizer puts before, between and after its texts."""

    gaps: list[list[int]]
    first_typed: int | None = None  # where the tokens of type 1 begin, counted from the first text's end

    @property
    def size(self) -> int:
        return sum(map(len, self.gaps))


@lru_cache(maxsize=16)
def layout_of(tokenizer: Tokenizer, texts: int) -> Layout:
    probe = tokenizer.backend.encode("a", "b" if texts == 2 else None)
    gaps: list[list[int]] = [[] for _ in range(texts + 1)]
    owners, gap = probe.sequence_ids, 0
    for token, owner in zip(probe.ids, owners, strict=True):
        if owner is None:
            gaps[gap].append(token)
        else:
            gap = owner + 1
    eos = tokenizer.backend.token_to_id(tokenizer.special_token("eos_token") or "")
    if tokenizer.config.get("add_eos_token") and eos is not None and not gaps[-1]:
        gaps[-1].append(eos)  # some checkpoints leave this to their tokenizer's class
    return Layout(gaps, probe.type_ids.index(1) - len(gaps[0]) - owners.count(0) if 1 in probe.type_ids else None)


@lru_cache(maxsize=16)
def escaper_of(tokenizer: Tokenizer, template: str) -> Escaper:
    added = tokenizer.backend.get_added_tokens_decoder().values()
    control = (
        token.content for token in added if token.special or (token.content.strip() and token.content in template)
    )
    return Escaper(tokenizer, frozenset(control))


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer text is cut first, as transformers does it."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


class PromptBuilder:
    """For the inputs of one call. `field` is their name in errors, and `role` is "query" or "document" if known."""

    def __init__(self, encoder: Encoder, params: PoolingParams, field: str, role: str | None = None) -> None:
        assert encoder.checkpoint.pooling
        self.encoder = encoder
        self.config = encoder.checkpoint.pooling
        self.params = params
        self.field = field
        self.made = 0
        context = encoder.checkpoint.max_model_len
        self.context = min(context, self.config.length_of(role or params.prompt_name) or context)
        wanted = params.truncate_prompt_tokens
        self.limit = min(wanted, self.context) if wanted and wanted > 0 else self.context
        self.side = params.truncation_side or self.config.truncation_side
        self.is_templated = bool(self.config.message_format or self.config.answer_token_ids or encoder.own_template)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.encoder.need_tokenizer(self.field)

    def instruction(self, *usual_names: str) -> str:
        """The request's own, or one of the checkpoint's prompts."""
        params, prompts = self.params, self.config.prompts
        if params.instruction is not None:
            self.encoder.check_length(params.instruction, "instruction")
            return params.instruction
        known = f"one of {', '.join(prompts)}" if prompts else "left out, since this model has no prompts"
        require(params.prompt_name is None or params.prompt_name in prompts, "prompt_name", f"must be {known}")
        return self.config.prompt(params.prompt_name or "", *usual_names)

    def singles(self, inputs: Sequence[Any], instruction: str) -> Iterator[PoolingPrompt]:
        """An input is a text, or token ids, which get no instruction and no special tokens."""
        for are_texts, run in groupby(inputs, lambda one: isinstance(one, str)):
            if not are_texts:
                yield from map(self.from_token_ids, run)
            elif self.is_templated:
                yield from (self.from_template({"user": text}, instruction) for text in run)
            else:
                layout = self.layout(1)
                instructed = self.check_room(instruction, layout)
                skipped = len(layout.gaps[0]) + instructed if instruction and not self.config.include_prompt else 0
                for token_ids in self.tokenize([*run], instruction):
                    kept = self.cut(token_ids, self.room(len(token_ids), layout.size))
                    yield self.finish([*layout.gaps[0], *kept, *layout.gaps[1]], skipped)

    def pairs(self, queries: Sequence[str], documents: Sequence[str], instruction: str) -> Iterator[PoolingPrompt]:
        """One query for all the documents, or one for each."""
        repeats = len(documents) if len(queries) == 1 else 1
        if self.is_templated:
            if repeats > 1 and self.params.truncate_prompt_tokens:  # or all of it is tokenized for each document
                queries = [self.cut_text(self.checked(queries[0]), self.limit, self.side)]
            for query, document in zip([*queries] * repeats, documents, strict=True):
                yield self.from_template({"query": query, "document": self.cut_document(document)}, instruction)
            return
        layout = self.layout(2)
        instructed = self.check_room(instruction, layout)
        before, between, after = layout.gaps
        firsts = (first for first in self.tokenize(queries, instruction) for _ in range(repeats))
        for first, second in zip(firsts, self.tokenize(documents), strict=True):
            second = second[: self.params.max_tokens_per_doc]
            sizes = share_room(len(first), len(second), self.room(len(first) + len(second), layout.size, is_pair=True))
            keeps_query = sizes[0] > instructed or sizes[0] == len(first) or not instructed
            require(keeps_query, "instruction", "leaves no room for the query beside so long a document")
            typed = 0 if layout.first_typed is None else len(before) + sizes[0] + layout.first_typed
            token_ids = [*before, *self.cut(first, sizes[0]), *between, *self.cut(second, sizes[1]), *after]
            yield self.finish(token_ids, second_text=typed)

    def layout(self, texts: int) -> Layout:
        return layout_of(self.tokenizer, texts) if self.params.add_special_tokens else Layout([[]] * (texts + 1))

    def checked(self, text: Any) -> str:
        self.encoder.check_length(check_text(text, self.field), self.field)
        return text

    def tokenize(self, texts: Sequence[str], instruction: str = "") -> Iterator[list[int]]:
        batch, characters = [], 0
        for number, text in enumerate(texts, 1):
            text = instruction + self.checked(text)
            batch.append(text.lower() if self.config.lowercase else text)
            characters += len(text)
            if len(batch) == BATCH_TEXTS or characters > BATCH_CHARACTERS or number == len(texts):
                yield from (
                    one.ids for one in self.tokenizer.backend.encode_batch_fast(batch, add_special_tokens=False)
                )
                batch, characters = [], 0

    def check_room(self, instruction: str, layout: Layout) -> int:
        """Gives the instruction's tokens. If truncation kept it alone, every input would get the same result."""
        if not instruction:
            return 0
        tokens = layout.size + len(next(self.tokenize([instruction])))
        field = "instruction" if self.params.instruction else "truncate_prompt_tokens"
        complaint = f"leaves no room for a text: the prompt and special tokens take {tokens} of {self.limit} tokens"
        require(tokens < self.limit, field, complaint)
        return tokens - layout.size

    def room(self, tokens: int, fixed: int, is_pair: bool = False) -> int:
        """How many of the texts' tokens may stay, beside those that cannot be cut."""
        if tokens + fixed <= self.limit:
            return tokens
        if not self.params.truncate_prompt_tokens:
            detail = f"{self.field}[{self.made}] makes {tokens + fixed} tokens{' with its query' * is_pair}"
            raise too_long(self.context, f"{detail}. Set truncate_prompt_tokens to -1 to cut it", self.field)
        require(fixed < self.limit, "truncate_prompt_tokens", f"leaves no room beside {fixed} tokens that must stay")
        return self.limit - fixed

    def cut(self, token_ids: list[int], keep: int) -> list[int]:
        return token_ids[:keep] if self.side == "right" else token_ids[len(token_ids) - keep :]

    def cut_text(self, text: str, keep: int, side: str = "right") -> str:
        offsets = self.tokenizer.backend.encode_batch([text], add_special_tokens=False)[0].offsets
        if len(offsets) <= keep:
            return text
        return text[: offsets[keep][0]] if side == "right" else text[offsets[-keep - 1][1] :]

    def cut_document(self, text: Any) -> str:
        limit = self.params.max_tokens_per_doc
        return self.cut_text(self.checked(text), limit) if limit else self.checked(text)

    def from_token_ids(self, given: Any) -> PoolingPrompt:
        """The special tokens that they come with are not cut off, since a model may pool just one of those."""
        if not is_list(given):
            complaint = f"must be text or a list of token ids, not {type(given).__name__}"
            raise RequestError(f"{self.field}[{self.made}] {complaint}.", self.field)
        token_ids = check_token_ids(given, self.field, self.encoder.checkpoint.vocab_size)
        before, after = layout_of(self.tokenizer, 1).gaps if self.encoder.tokenizer else ([], [])
        start = len(before) if token_ids[: len(before)] == before else 0
        end = len(token_ids) - (len(after) if token_ids[start:][-len(after) :] == after else 0)
        kept = self.cut(token_ids[start:end], self.room(end - start, len(token_ids) - (end - start)))
        return self.finish([*token_ids[:start], *kept, *token_ids[end:]])

    def from_template(self, texts: dict[str, str], instruction: str) -> PoolingPrompt:
        """Takes the texts by role. They are cut, and never the template's own end, on which the result depends."""
        texts = {role: self.checked(text) for role, text in texts.items()}
        token_ids = self.render(texts, instruction)
        if len(token_ids) <= self.limit:
            return self.finish(token_ids)
        first, second, *_ = *map(len, self.tokenize([*texts.values()])), 0
        fixed = len(self.render(dict.fromkeys(texts, ""), instruction))
        room = self.room(len(token_ids) - fixed, fixed, is_pair="query" in texts)
        keep, side = min(room, first + second), self.side
        while keep:
            sizes = share_room(first, second, keep)
            kept = {role: self.cut_text(texts[role], size, side) for role, size in zip(texts, sizes, strict=False)}
            if len(token_ids := self.render(kept, instruction)) <= self.limit:
                return self.finish(token_ids)
            # A text can take more tokens within the template, where a control token in it is spelt out.
            keep = keep * room // (len(token_ids) - fixed)
        raise RequestError(f"truncate_prompt_tokens leaves too little room beside {fixed} tokens.", self.field)

    def render(self, texts: dict[str, str], instruction: str) -> list[int]:
        template = self.encoder.chat_template() or ""
        if not template or ("document" in texts and "document" not in template):
            raise RequestError(
                f"This model needs a chat template for the roles {' and '.join(texts)}: set chat_template.", "model"
            )
        escaper = escaper_of(self.tokenizer, template)
        messages = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}] if self.config.message_format == "structured" else text,
            }
            for role, text in escaper.escape(({"system": instruction} if instruction else {}) | texts).items()
        ]
        variables = self.config.template_variables | self.encoder.template_defaults | {"tokenize": False}
        try:
            text = self.tokenizer.templater.apply_chat_template(messages, chat_template=template, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template refused this input: {error!s:.500}", self.field) from error
        return escaper.encode(text)

    def finish(self, token_ids: list[int], skipped: int = 0, second_text: int = 0) -> PoolingPrompt:
        require(token_ids, self.field, "must not be empty")
        self.made += 1
        if self.config.has_head and self.config.is_causal:  # such a head was trained on the last token before padding
            while len(token_ids) > 1 and token_ids[-1] == self.encoder.checkpoint.config.get("pad_token_id"):
                token_ids.pop()
        return PoolingPrompt(token_ids, Segments(min(skipped, len(token_ids) - 1), second_text))
