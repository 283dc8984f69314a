"""The CPU time that reading a streamed reply takes for each token: python benchmarks/reading.py"""

import re
import time
from pathlib import Path

from rayllm.chat.format import HARMONY, HERMES, PYTHON, CallFormat, ReplyFormat, TaggedSyntax
from rayllm.chat.markers import KEY
from rayllm.chat.reader import Reader
from rayllm.chat.tools import Tool

TAGS = TaggedSyntax(f"\n<parameter={KEY}>\n", f"\n<parameter={KEY}>\n", "\n</parameter>")
FORMATS = {
    "JSON": ReplyFormat((HERMES,)),
    "XML": ReplyFormat((CallFormat("<tool_call>\n<function=", ">", TAGS, end=("\n</function>\n</tool_call>",)),)),
    "Python": ReplyFormat((CallFormat("<|calls|>[", "", PYTHON, (", ",), ("]<|/calls|>",)),)),
    "channels": HARMONY,
}
TOOL = Tool("write", parameters={"type": "object", "properties": {"text": {"type": "string"}}})
TOKEN = re.compile(r"<\|[^|]+\|>| ?\w{1,6}|\s+|[^\w\s]{1,2}")  # about as a real vocabulary cuts text


def microseconds(format: ReplyFormat, reply: str) -> float:
    tokens, best = TOKEN.findall(reply), float("inf")
    for _ in range(3):
        reader = Reader(format, {TOOL.name: TOOL})
        start = time.process_time()
        for token in tokens:
            reader.feed(token)
        best = min(best, time.process_time() - start)
    return best / len(tokens) * 1e6


def main() -> None:
    source = Path(__file__).read_text().replace("<", "(")
    print(f"{'format':10}{'characters':>12}{'thought':>10}{'content':>10}{'a string':>10}{'numbers':>10}")
    for name, format in FORMATS.items():
        for size in 4_000, 400_000:
            text = (source * (size // len(source) + 1))[:size]
            values = {"text": text}, {"list": [{"x": number} for number in range(size // 12)]}
            calls = (format.calls[0].spell([{"name": TOOL.name, "arguments": one}]) for one in values)
            replies = format.think_start + text, format.answer_start + text, *calls
            print(f"{name:10}{size:>12,}", *(f"{microseconds(format, reply):9.1f}" for reply in replies))


if __name__ == "__main__":
    main()
