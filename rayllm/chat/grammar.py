"""The grammar of a whole reply. A thought is free, and the constraints bind what follows it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from rayllm.chat.argument_grammar import LiteralGrammar, arguments_grammar, schema_of, with_definitions
from rayllm.chat.conversation import Prompt
from rayllm.chat.format import CallFormat, LiteralSyntax
from rayllm.chat.lark import TEXT, Lark
from rayllm.chat.markers import NAME, SPACE, edges, exactly, literal
from rayllm.chat.tools import Tool

MAX_FORCED_CALLS = 8  # or a small model may call until its context is full
BLANK_LINE = r"/\n{0,2}/"


@dataclass
class ReplyGrammar:
    prompt: Prompt
    tools: Mapping[str, Tool]
    forced: bool
    parallel: bool

    def __post_init__(self) -> None:
        self.format = self.prompt.template.format
        self.lark = Lark(self.prompt.template, exact=self.forced)
        self.schemas = {name: schema_of(tool) for name, tool in self.tools.items() if self.forced or tool.strict}
        self.arguments: dict[tuple[object, str | None], str] = {}

    def bound(self, answer: str | None, may_think: bool) -> str:
        """The reply is calls, or an answer under this grammar of llguidance's."""
        lark, format = self.lark, self.format
        formats = (format.calls[:1] if self.forced else format.calls) if self.tools else ()
        choices = [self.only_calls(call, beside_json=bool(answer)) for call in formats]
        if answer:
            opening = "" if self.prompt.answering else lark.spaced(format.answer_start)
            closings = [
                lark.spaced(text) for text in format.wrappers if text != format.answer_start and format.answer_start
            ]
            choices.append(f"{opening} {self.embed(answer)} {lark.rule(*closings[:1], '')}")
        thought = f"{lark.until(format.think_end)} {BLANK_LINE}"
        if not self.prompt.thinking:
            opened, skipped = (lark.spaced(text) for text in (format.think_start, format.think_end))
            thought = f"({opened} {thought} | {skipped} {BLANK_LINE})?" if may_think else ""
        return lark.text(f"{thought} {lark.rule(*filter(None, choices))}")

    def embed(self, grammar: str) -> str:
        inner = json.loads(grammar)["grammars"][0] if grammar.startswith("{") else {"lark_grammar": grammar}
        if inner.get("json_schema") is not None:
            return self.lark.json(inner["json_schema"])
        return self.lark.rule(f"%lark {{\n{inner['lark_grammar']}\n}}")

    def free(self) -> str:
        """The reply is any text. A call that begins in it must be well formed, and name a real tool."""
        lark, format = self.lark, self.format
        answer = lark.rule(self.text_and_calls())
        unfinished = f"{lark.prose(format.think_end)} {TEXT}"
        thought = f"({lark.until(format.think_end)} {answer} | {unfinished})"
        if self.prompt.thinking:
            return lark.text(thought)
        opening = lark.spaced(format.think_start)
        # A lazy lexeme wins over the free text that matches it too.
        opening = opening if lark.first_token(format.think_start) else lark.rule(opening, options="[lazy]")
        return lark.text(f"{answer} | {opening} {thought}")

    def text_and_calls(self) -> str:
        lark, format = self.lark, self.format
        announced = [call for call in format.calls if call.announced]
        prose = self.prose([call.start for call in announced])
        whole = bool(format.wrappers)  # which may begin as a call does
        calls = [f"{lark.after_text(call.start, whole=whole)} {self.calls_from_name(call)}" for call in announced]
        bare = [self.bare_calls(call) for call in format.calls if call.bare]
        if self.parallel:
            return f"{lark.repeat(bare, '?')} {lark.repeat(prose + calls, '*')} {TEXT}"
        return lark.rule(f"{lark.repeat(prose, '*')} {lark.rule(TEXT, *calls)}", *bare)

    def prose(self, openings: list[str]) -> list[str]:
        """The ways in which text may run into a control token that opens neither a call nor the thought."""
        lark, format = self.lark, self.format
        if not lark.split(format.think_start.strip())[0]:
            openings = [*openings, format.think_start]
        tokens = lark.other_tokens(openings)
        wrappers = [lark.after_text(text) for text in format.wrappers if lark.first_token(text)]
        return [*filter(None, [tokens and f"{TEXT} {tokens}", *wrappers, *map(self.mention, openings)])]

    def mention(self, marker: str) -> str | None:
        """The control token that opens a thought or a call may also stand in a sentence."""
        lark = self.lark
        token = lark.first_token(marker)
        if not token or any(token in wrapper for wrapper in self.format.wrappers):
            return None
        if marker == self.format.think_start:
            return lark.spell(token, r"(?s:.*)\S(?s:.*)")
        following = marker.partition(token)[2].strip()
        expected = exactly(following[0])[0] if following else r"\w"
        return lark.spell(token, "(?s:.*)", rf"[ \t]*[^\s{{<{expected}]")

    def only_calls(self, call: CallFormat, beside_json: bool) -> str:
        """One call or more, with no text around them."""
        lark = self.lark
        if call.bare and beside_json:
            return self.as_json_object(call)
        calls = f"{self.before_name(call.start)} {self.calls_from_name(call)}"
        if call.between or not self.parallel:
            return calls
        calls = lark.rule(calls)
        return f"{calls} ({BLANK_LINE} {calls}){self.more()}"

    def as_json_object(self, call: CallFormat) -> str:
        """A bare call begins as an answer in JSON does, and only within JSON can llguidance follow both."""
        if not call.start.startswith("{"):
            return ""
        choices = []
        for name in self.tools:
            arguments = self.schemas.get(name) or schema_of(Tool(name, parameters={"type": "object"}))
            *fixed, (key, _) = json.loads(f"{call.start}{name}{call.name_end}0}}").items()
            properties = {field: {"const": value} for field, value in fixed} | {key: arguments}
            whole = {"type": "object", "properties": properties, "required": [*properties]}
            choices.append(self.lark.json(with_definitions(whole | {"additionalProperties": False}, arguments)))
        return self.lark.rule(*choices)

    def bare_calls(self, call: CallFormat) -> str:
        """Only the name of a real tool tells such a call from an answer in JSON."""
        lark, syntax, head = self.lark, call.arguments, call.start + NAME + call.name_end
        if "{" in call.start or not isinstance(syntax, LiteralSyntax):
            rests = self.arguments_by_name(call)
        else:  # a sentence may begin with a tool's name too, so the call is certain only at its bracket
            head += syntax.brackets[0]
            rests = [
                (names, LiteralGrammar(lark, syntax, self.schemas[name] if name else {}).arguments(opened=True))
                for names, name in self.name_groups()
            ]
        heads = (
            f"{lark.rule(lark.spaced(head, fill={NAME: names}), options='[lazy]')} {rest}" for names, rest in rests
        )
        return f"{lark.rule(*heads)} {self.after_first(call)}"

    def calls_from_name(self, call: CallFormat) -> str:
        return f"{self.named(call)} {self.after_first(call)}"

    def after_first(self, call: CallFormat) -> str:
        """The further calls of a list, and its end. A forced call gets only the usual form of each marker."""
        lark, cut = self.lark, 1 if self.forced else None
        end = lark.rule(*map(lark.spaced, call.end[:cut]))
        if not (call.between and self.parallel):
            return end
        between = lark.rule(*map(self.before_name, call.between[:cut]))
        return f"({between} {self.named(call)}){self.more()} {end}"

    def more(self) -> str:
        """How often another call may follow."""
        return f"{{0,{MAX_FORCED_CALLS - 1}}}" if self.forced else "*"

    def before_name(self, marker: str) -> str:
        return self.lark.spaced(marker, self.trail(marker))

    def trail(self, marker: str) -> str:
        """The whitespace that ends a marker."""
        return self.lark.atoms(edges(marker)[1])

    def named(self, call: CallFormat) -> str:
        """A tool's name, and its arguments."""
        head = NAME + call.name_end.rstrip()
        return self.lark.rule(
            *(f"{self.lark.spell(head, fill={NAME: names})} {rest}" for names, rest in self.arguments_by_name(call))
        )

    def name_groups(self) -> list[tuple[str, str | None]]:
        """A pattern of names, and the tool whose schema binds them. Tools that are held to no schema share one."""
        loose = "|".join(literal(name) for name in self.tools if name not in self.schemas)
        groups: list[tuple[str, str | None]] = [(literal(name), name) for name in self.schemas]
        return [*groups, (f"({loose})", None)] if loose else groups

    def arguments_by_name(self, call: CallFormat) -> list[tuple[str, str]]:
        """A pattern of names, and the grammar of their arguments."""
        groups = self.name_groups()
        space = self.trail(NAME + call.name_end) if self.forced else SPACE * isinstance(call.arguments, LiteralSyntax)
        for _, name in groups:
            if (call.arguments, name) not in self.arguments:
                schema = self.schemas[name] if name else None
                self.arguments[call.arguments, name] = arguments_grammar(self.lark, call.arguments, schema)
        return [
            (names, f"{f'/{space}/' if space else ''} {self.arguments[call.arguments, name]}") for names, name in groups
        ]
