"""Works out a model's reply format from its chat template.

It renders turns that hold marked values, and reads off what surrounds each value. The result counts only if the
reader then reads a harder turn rightly.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import takewhile

from rayllm.chat.format import CDATA, HARMONY, CallFormat, LiteralSyntax, ReplyFormat, TaggedSyntax, bare_formats
from rayllm.chat.markers import KEY, NAME, NUMBER, TAG, WORD, beginnings, pieces
from rayllm.chat.parts import Call, Json
from rayllm.chat.reader import Reader
from rayllm.chat.tools import Tool

QUESTION, THOUGHT, ANSWER, RESULT = "Zquestion", "Zthought", "Zanswer", "Zresult"
NAMES, IDS = ("zfirst", "zsecond"), ("Zidfirst1", "Zidsecon2")
TWO_STRINGS = {"zkeyb": "Zvalueb", "zkeya": "Zvaluea"}  # out of order, to show whether the template sorts them
HARDER = {"zkeyb": "a, <b>\n c", "zkeya": "7", "zcount": 7654, "zflag": True, "zlist": ["Zitem"]}
TYPES = {"zkeyb": "string", "zkeya": "string", "zcount": "integer", "zflag": "boolean", "zlist": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "Zabout"} for key, kind in TYPES.items()},
    "required": [],
}
TOOLS = [Tool(name, "Zabout", PARAMETERS) for name in NAMES]

LITERAL = re.compile(
    r"""([{(])\s*(["']?)zkey[ab]\2\s*([:=])\s*(\S+?)Zvalue[ab]\4\s*,\s*\2zkey[ab]\2\s*\3\s*\4Zvalue[ab]\4\s*([})])"""
)
ARGUMENT = re.compile(r"zkey[ab](.*?)Zvalue[ab]", re.DOTALL)
TRAILING_ID = re.compile(rf'^\s*,\s*"\w+"\s*:\s*"{WORD}"')

# Takes messages and whether to add the generation prompt. Gives nothing if the template raises.
Render = Callable[[list[Json], bool], str]


def user(text: str = QUESTION) -> Json:
    return {"role": "user", "content": text}


def assistant(content: str = "", *arguments: Json, **fields: str) -> Json:
    """With a call for each set of arguments."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": one}}
        for call_id, name, one in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": content, **fields, **({"tool_calls": calls} if calls else {})}


def shared_start(one: str, other: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(pieces(one), pieces(other), strict=False))
    return "".join(piece for piece, _ in pairs)


def shared_end(one: str, other: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(pieces(one)[::-1], pieces(other)[::-1], strict=False))
    return "".join([piece for piece, _ in pairs][::-1])


def without_start(text: str, start: str) -> str:
    """Takes off as much of the start as the text has, whatever the whitespace."""
    for piece in pieces(start):
        if not piece.isspace():
            if not text.lstrip().startswith(piece):
                break
            text = text.lstrip().removeprefix(piece)
    return text


def squeezed(text: str) -> str:
    return "".join(text.split())


def first_tag(text: str) -> str:
    """With the whitespace before it."""
    tag = TAG.match(text.lstrip())
    return text[: text.index(tag[0]) + len(tag[0])] if tag else ""


def ends_with_tag(text: str) -> bool:
    return bool(text.strip() and TAG.fullmatch(pieces(text.strip())[-1]))


def turn(render: Render, *messages: Json, prompt: bool = False) -> str:
    """What follows the question. Some templates move the system message and the tools about before it."""
    return render([user(), *messages], prompt).partition(QUESTION)[2]


def probe_reasoning(render: Render, format: ReplyFormat) -> ReplyFormat:
    """`render` has thinking turned on."""
    answering = turn(render, assistant(ANSWER, reasoning_content=THOUGHT))
    calling = turn(render, assistant("", TWO_STRINGS, reasoning_content=THOUGHT))
    if HARMONY.think_start + THOUGHT in answering and HARMONY.answer_start + ANSWER in answering:
        return HARMONY
    before, found, after = (answering if THOUGHT in answering else calling).partition(THOUGHT)
    if not found:
        return format
    end = after.partition(ANSWER)[0] if ANSWER in after else first_tag(after)
    prompt = turn(render, prompt=True)
    if squeezed(before).startswith(squeezed(prompt)) and without_start(before, prompt).strip():
        start = without_start(before, prompt).lstrip("\n")
    elif prompt.startswith(before) and prompt[len(before) :].strip() and end.strip() not in prompt[len(before) :]:
        start = prompt[len(before) :]  # only the generation prompt opens a thought
    else:  # the last tag, or the one before the word that the closing marker repeats
        word = next((piece for piece in pieces(end) if piece.isalpha() and piece in before), "")
        start = before[max((tag.start() for tag in TAG.finditer(before, 0, before.rindex(word))), default=0) :]
    if not (start.strip() and end.strip()):
        return format
    return replace(format, think_start=start, think_end=end, reasons=True)


class Turns:
    """An assistant's turn as the model would write it: without the header, an empty thought, or the end of the turn."""

    def __init__(self, render: Render, format: ReplyFormat, end_tokens: Collection[str]) -> None:
        self.render = render
        self.format = format
        self.end_tokens = end_tokens
        self.header = format.without_thought(turn(render, prompt=True))
        ending = turn(render, assistant(ANSWER)).partition(ANSWER)[2]
        if not ending.strip():  # some templates leave a last answer open
            ending = first_tag(turn(render, assistant(ANSWER), user("Zlater")).partition(ANSWER)[2])
        answer_end = self.before_end_token(ending)
        self.ending = ending[len(answer_end) :] or ending

    def before_end_token(self, text: str) -> str:
        return text[: min((text.index(token) for token in self.end_tokens if token in text), default=None)]

    def written(self, message: Json) -> str:
        text, last = turn(self.render, message), "".join(pieces(self.header.rstrip())[-1:])
        if squeezed(text).startswith(squeezed(self.header)) or not (TAG.match(last) and last in text):
            text = without_start(text, self.header)
        else:  # the generation prompt has more before the header than a past turn has
            text = text.partition(last)[2]
        for marker in self.format.think_start.strip(), self.format.think_end.strip():
            text = text.lstrip().removeprefix(marker) if text.lstrip().startswith(marker) else text
        return self.before_end_token(text.rstrip().removesuffix(shared_end(text.rstrip(), self.ending.rstrip())))


def probe_wrappers(turns: Turns) -> ReplyFormat:
    """Some templates put markers around the content, and some put others around content that comes with calls."""
    start = turns.written(assistant(ANSWER)).partition(ANSWER)[0]
    start = start if start.strip() else ""
    think_end = turns.format.think_end.removesuffix(start)
    ending = turn(turns.render, assistant(ANSWER)).partition(ANSWER)[2]
    end = turns.before_end_token(ending) if start or turns.before_end_token(ending) != ending else ""
    wrappers = [start.strip(), *(text for text in beginnings(end) if ends_with_tag(text))]
    before, found, after = turns.written(assistant(ANSWER, TWO_STRINGS)).partition(ANSWER)
    closing = think_end if after.startswith(think_end) else first_tag(after)
    if found and closing and before.strip() != start.strip() and ends_with_tag(before):
        wrappers += [before.rstrip(), closing.strip()]
    return replace(turns.format, think_end=think_end, answer_start=start, wrappers=tuple(filter(TAG.search, wrappers)))


def probe_calls(turns: Turns, format: ReplyFormat) -> ReplyFormat | None:
    """None if the template writes no calls, or none that can be read."""
    one, two = (with_slots(turns.written(assistant("", *[TWO_STRINGS] * count))) for count in (1, 2))
    start, named, rest = one.partition(NAME)
    if format.wrappers and start.strip().startswith(empty_content := "".join(format.wrappers[-2:])):
        start = start.lstrip().removeprefix(empty_content)
    found = split_literal(rest) or split_tagged(rest, turns.written(assistant("", HARDER)))
    if not (named and found):
        return None
    name_end, syntax, end = found
    syntax = replace(syntax, sorted_keys=rest.find("zkeya") < rest.find("zkeyb"))
    spelt = rest[: len(rest) - len(end)]
    several = two.count(spelt) == 2
    between = two.partition(spelt)[2].partition(NAME)[0] if several else ""
    if several and squeezed(between) == squeezed(alone := shared_start(end, between)) + squeezed(start):
        between, end = "", alone
    call = CallFormat(start, name_end, syntax, variants(between) if between else (), variants(end))
    calls = bare_formats(call) if call.start.lstrip().startswith("{") and squeezed(end) == "}" else (call,)
    after_content = with_slots(turns.written(assistant(ANSWER, TWO_STRINGS))).partition(ANSWER)[2].partition(NAME)
    if after_content[1] and not squeezed(after_content[0]).endswith(squeezed(start) or NAME):
        calls += (replace(call, start=after_content[0]),)
    format = replace(format, calls=calls)
    return format if reads_back(turns, format, several) else None


def with_slots(text: str) -> str:
    for slot, marks in (NAME, NAMES), (WORD, IDS):
        text = re.sub("|".join(marks), slot, text)
    return re.sub(r"\b[0-2]\b", NUMBER, text)  # a call's index


def variants(marker: str) -> tuple[str, ...]:
    """A model need not write an id that follows the arguments."""
    return tuple(dict.fromkeys([TRAILING_ID.sub("", marker), marker]))


def split_literal(text: str) -> tuple[str, LiteralSyntax, str] | None:
    """Takes what follows a call's name. Gives what comes before the arguments, their syntax, and what follows."""
    if not (match := LITERAL.search(text)):
        return None
    opening, key_quote, assign, quote, closing = match.groups()
    syntax = LiteralSyntax(opening + closing, assign, bool(key_quote), "" if quote in "\"'" else quote)
    return text[: match.start()], syntax, text[match.end() :]


def split_tagged(text: str, harder: str) -> tuple[str, TaggedSyntax, str] | None:
    parts = ARGUMENT.split(text, maxsplit=1)
    if len(parts) < 3 or not (second := re.search(r"zkey[ab](?!.*zkey[ab].*Zvalue).*Zvalue[ab]", parts[2], re.DOTALL)):
        return None
    before, key_end = parts[:2]
    joint, after = (re.sub("zkey[ab]", KEY, part) for part in (parts[2][: second.start()], parts[2][second.end() :]))
    key_start = shared_end(before, joint).lstrip('">')
    close = joint.removesuffix(key_start)
    if not (key_start.strip() and close.strip() and after.startswith(close.rstrip())):
        return None
    other_end = harder.partition("zcount")[2].partition("7654")[0]
    typed = (a if a == b else WORD for a, b in zip(pieces(key_end), pieces(other_end), strict=False))
    item = re.search(rf"zlist{re.escape(key_end + key_start)}(\w+){re.escape(key_end)}Zitem", harder)
    opening = key_start + KEY
    syntax = TaggedSyntax(
        opening + key_end, opening + "".join(typed), close, item[1] if item else "", CDATA[0] in harder
    )
    return before.removesuffix(key_start), syntax, after.removeprefix(close.rstrip())


def reads_back(turns: Turns, format: ReplyFormat, several: bool) -> bool:
    samples: list[tuple[str, list[Json]]] = [("", [HARDER]), ("", [{}]), (ANSWER, [TWO_STRINGS, {}][: 1 + several])]
    for content, arguments in samples:
        reader = Reader(format, {tool.name: tool for tool in TOOLS})
        parts = reader.feed(turns.written(assistant(content, *arguments)), "stop")
        try:
            calls = [(part.name, json.loads(part.text)) for part in parts if isinstance(part, Call)]
        except ValueError:
            return False
        if calls != [*zip(NAMES, arguments, strict=False)]:
            return False
    return True
