"""One reply to a prompt, as it grows."""

from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.engine.outputs.detokenizer import Detokenizer, StopFilter
from rayllm.engine.request import Delta, FinishReason, Progress, Request, SequenceUpdate
from rayllm.engine.step import TokenLogprobs


class Choice:
    """Gathers tokens and their text until `take` hands them over."""

    def __init__(self, request: Request, index: int, tokenizer: Tokenizer | None) -> None:
        params = request.params
        self.request = request
        self.params = params
        self.index = index
        self.detokenizer = None
        if tokenizer and params.detokenize:
            self.detokenizer = Detokenizer(tokenizer, request.prompt_token_ids, params.skip_special_tokens)
        self.stops = StopFilter(params.stop_strings, params.include_stop_str_in_output) if params.stop else None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.token_count = 0
        self.decoded_characters = 0
        self.characters_to_skip = 0
        self.text = ""
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.offsets: list[int] = []

    def resume(self, progress: Progress) -> None:
        """Reads the tokens that were sent again, which restores any text that was being held back."""
        self.extend(SequenceUpdate(0, progress.token_ids))
        self.token_ids = []
        self.characters_to_skip = progress.characters

    def extend(self, update: SequenceUpdate) -> None:
        tokens = update.tokens
        ended_by_token = update.finish_reason == "stop"
        for index, token in enumerate(tokens):
            self.token_ids.append(token)
            self.token_count += 1
            if update.logprobs:
                self.logprobs.append(update.logprobs[index])
                self.offsets.append(self.decoded_characters)
            hidden = ended_by_token and index == len(tokens) - 1 and not self.params.include_stop_str_in_output
            if self.detokenizer and not hidden:
                self.write(self.detokenizer.step(token))
                if self.finish_reason:
                    return
        if update.finish_reason:
            self.finish(update.finish_reason)

    def write(self, text: str) -> None:
        self.decoded_characters += len(text)
        if self.stops:
            text = self.stops.feed(text, may_stop=self.token_count > self.params.min_tokens)
            if self.stops.found:
                self.finish_reason, self.stop_reason = "stop", self.stops.found
        self.text += text

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        if reason == "stop" and self.token_ids[-1] in (self.params.stop_token_ids or ()):
            self.stop_reason = self.token_ids[-1]
        if self.detokenizer:
            self.write(self.detokenizer.flush())
        if self.stops:
            self.text += self.stops.held

    def take(self, cached_tokens: int) -> Delta:
        text = self.text
        if skip := self.characters_to_skip:
            text, self.characters_to_skip = text[skip:], max(0, skip - len(text))
        delta = Delta(
            self.request.id,
            self.index,
            text,
            self.token_ids,
            self.finish_reason,
            self.stop_reason,
            cached_tokens,
        )
        self.text, self.token_ids = "", []
        if self.params.logprobs is not None:
            delta.logprobs, delta.offsets = self.logprobs, self.offsets
            self.logprobs, self.offsets = [], []
        return delta
