"""The tokenizer as llguidance needs it, to turn a grammar into masks."""

import threading
from contextlib import suppress

from llguidance import LLTokenizer

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.inputs.tokenizer import end_of_text_ids, load_tokenizer
from rayllm.errors import RequestError

# Sets of tokens that llguidance allows at one stroke. The short ones serve the end of a bounded string.
SLICES = [r"[ \n\r\t]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{limit}}}' for limit in (2, 3, 4, 6, 10, 30, ""))]


class Vocabulary:
    """The first call builds it, which holds the GIL for up to seconds."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineConfig) -> None:
        self.checkpoint = checkpoint
        self.settings = settings
        self.built: LLTokenizer | None = None
        self.lock = threading.Lock()

    def __call__(self) -> LLTokenizer:
        with self.lock:
            self.built = self.built or self.build()
        return self.built

    def build_ahead(self) -> None:
        """For an engine that streams, where the first grammar would otherwise stall every other request."""
        if not self.settings.skip_tokenizer_init:
            with suppress(RequestError):  # a request that needs it is told
                self()

    def build(self) -> LLTokenizer:
        tokenizer = load_tokenizer(self.checkpoint.name, self.settings)
        assert tokenizer, "a request with a grammar is refused without one"
        size = max(self.checkpoint.vocab_size, tokenizer.backend.get_vocab_size())
        try:
            return LLTokenizer(tokenizer.backend.to_str(), size, [*end_of_text_ids(self.checkpoint, tokenizer)], SLICES)
        except ValueError as error:
            raise RequestError(f"Structured output cannot use this model's tokenizer: {error}") from None
