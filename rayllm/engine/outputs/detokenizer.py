"""Turns tokens into text one at a time, and cuts it at a stop string."""

from collections.abc import Iterable
from itertools import accumulate, islice

from tokenizers.decoders import DecodeStream

from rayllm.engine.inputs.tokenizer import Tokenizer

MAX_PENDING = 256  # the stream decodes them all at each step, and stray bytes may go on for ever


class Detokenizer:
    """Gives whole characters only, until `flush`."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool, kept: Iterable[int] = ()
    ) -> None:
        self.backend = tokenizer.backend
        self.decode = tokenizer.decode
        self.skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if kept:
            self.skipped = self.skipped.difference(kept)
        # Decoders treat the start of a text differently, so follow some token of the prompt that is whole.
        whole = (token for token in reversed(prompt) if token not in self.skipped and tokenizer.is_whole(token))
        self.context = list(islice(whole, 1))
        self.restart()

    def restart(self) -> None:
        self.stream = DecodeStream(self.context, skip_special_tokens=False)
        self.pending: list[int] = []  # tokens that have given no text yet

    def step(self, token: int) -> str:
        if token in self.skipped:
            return ""
        self.pending.append(token)
        try:
            text = self.stream.step(self.backend, token)
        except Exception:  # a stray byte made the decoder take back earlier text; it has no narrower class
            return self.flush()
        if text is None:
            return self.flush() if len(self.pending) == MAX_PENDING else ""
        self.pending.clear()
        return text

    def flush(self) -> str:
        """The text of the pending tokens, with U+FFFD for bytes that make no character."""
        if not self.pending:
            return ""
        before = self.decode(self.context)
        text = self.decode(self.context + self.pending)
        text = text[len(before) :] if text.startswith(before) else self.decode(self.pending)
        self.restart()
        return text


class StopFilter:
    """Passes text on, but holds back an ending that may turn out to begin a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self.include_stop = include_stop
        self.held = ""
        self.begun = dict.fromkeys(stops, 0)  # how many characters of each the text ends with
        self.found: str | None = None

    def feed(self, new: str, may_stop: bool) -> str:
        """Gives the text that is now certain. The stop string that is completed first wins."""
        old, text = len(self.held), self.held + new
        starts = ((text.find(stop, old - begun), stop) for stop, begun in self.begun.items())
        if may_stop and (matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]):
            end, start, self.found = min(matches)
            self.held = ""
            return text[: end if self.include_stop else start]
        for stop, begun in self.begun.items():
            self.begun[stop] = len(text) - unfinished_start(text, stop, old - begun)
        cut = len(text) - max(self.begun.values())
        self.held = text[cut:]
        return text[:cut]


def unfinished_start(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending of the text begins that more text could make into the stop string."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start


def decode_with_offsets(tokenizer: Tokenizer, token_ids: list[int]) -> tuple[str, list[int]]:
    """The text of a prompt, and where each token begins in it."""
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=False)
    parts = [*map(detokenizer.step, token_ids), detokenizer.flush()]
    return "".join(parts), [*accumulate(map(len, parts), initial=0)][: len(token_ids)]
