"""Tool calls and reasoning come out the same, wherever the text is cut."""

import json
import random

import pytest

from rayllm.chat.calls import MOST_HELD_SPACE, CallParser
from rayllm.chat.parts import Call, joined
from rayllm.chat.reading import Reader
from rayllm.chat.tools import HERMES, LLAMA, MISTRAL

TRICKY = json.dumps({"text": 'a } " \\ </tool_call> {', "list": [{"é": 1}]}, ensure_ascii=False)
F = f'{{"name": "f", "arguments": {TRICKY}}}'
G = '{"name": "g", "arguments": {}}'
BOTH = [("f", TRICKY), ("g", "{}")]
CASES = [
    (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>", BOTH),
    (
        HERMES,
        f"Let me see.\n\n<tool_call>{G}</tool_call>\nDone.",
        [("Content", "Let me see."), BOTH[1], ("Content", "Done.")],
    ),
    (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', [("f", '{"a": 1}')]),
    (HERMES, '<tool_call>{"name": "g"}</tool_call>', BOTH[1:]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1', [("f", '{"a": 1')]),
    (HERMES, f"a < b, and {G} <tool \n", [("Content", f"a < b, and {G} <tool \n")]),
    (HERMES, f"<think>\nHm.</think>\n\n<tool_call>{G}</tool_call>", [("Reasoning", "Hm."), BOTH[1]]),
    (HERMES, "<think>a </thin", [("Reasoning", "a </thin")]),
    (HERMES, "<thin", [("Content", "<thin")]),
    (HERMES, "\n<think>", [("Content", "\n<think>")]),
    (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", BOTH),
    (MISTRAL, f"[TOOL_CALLS][{F}][TOOL_CALLS][{G}]", BOTH),
    (MISTRAL, "[1, 2] [TOOL", [("Content", "[1, 2] [TOOL")]),
    (LLAMA, f"{F}; {G}".replace("arguments", "parameters"), BOTH),
    (LLAMA, f"<|python_tag|>{G}", BOTH[1:]),
    (
        LLAMA,
        ' {"name": "Ada", "parameters": {}} is JSON',
        [("Content", ' {"name": "Ada", "parameters": {}} is JSON')],
    ),
    (LLAMA, '{"a": ', [("Content", '{"a": ')]),
]


def read(style, pieces, several=True, reasons=None):
    reader = Reader(reasons, CallParser(style, {"f", "g"}, several))
    parts = joined([part for n, piece in enumerate(pieces, 1) for part in reader.feed(piece, n == len(pieces))])
    return [(part.name if isinstance(part, Call) else type(part).__name__, part.text) for part in parts]


@pytest.mark.parametrize(("style", "text", "expected"), CASES, ids=range(len(CASES)))
def test_cut_at_every_position(style, text, expected):
    assert read(style, list(text)) == expected
    for cut in range(len(text) + 1):
        assert read(style, [text[:cut], text[cut:]]) == expected


def test_any_text_reads_the_same_in_any_pieces():
    words = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>", "TOOL", G, " " * 40]
    words += '{}[]"\\ \n<a;'
    for seed in range(3000):
        rng = random.Random(seed)
        style = rng.choice([HERMES, MISTRAL, LLAMA])
        text = "".join(rng.choices(words, k=rng.randint(1, 9)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(style, pieces) == read(style, [text]), seed


@pytest.mark.parametrize(
    ("beginning", "repeated", "before"),
    [("a", " ", [("Content", "a" + " " * (5000 - MOST_HELD_SPACE))]), ("<tool_call>", ", ", [])],
    ids=["space", "filler"],
)
def test_what_is_read_again_with_each_token_stays_short(beginning, repeated, before):
    pieces = [beginning, *[repeated] * 5000]
    parser = CallParser(HERMES, {"g"}, several=True)
    for piece in pieces:
        parser.feed(piece, last=False)
        assert len(parser.held) <= MOST_HELD_SPACE
    assert read(HERMES, [*pieces, f"<tool_call>{G}"]) == [*before, BOTH[1]]


def test_one_call_at_most_and_reasoning_that_the_prompt_opened():
    assert read(HERMES, [CASES[0][1]], several=False) == BOTH[:1]
    assert read(HERMES, ["Hm.</think>Yes."], reasons=True) == [("Reasoning", "Hm."), ("Content", "Yes.")]
