"""One reply to a prompt, as it grows."""

from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.engine.outputs.detokenizer import Detokenizer, StopFilter
from rayllm.engine.outputs.thought import Thought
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
        markers = params.reply_markers
        if tokenizer and params.detokenize:
            kept = markers.kept_token_ids if markers else ()
            self.detokenizer = Detokenizer(tokenizer, request.prompt_token_ids, params.skip_special_tokens, kept)
        self.thought = Thought(markers) if markers and markers.think_start else None
        self.reported_reasoning = 0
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
        self.extend(SequenceUpdate(0, progress.token_ids), within_budget=False)
        self.take_reasoning_tokens()
        self.token_ids = []
        self.characters_to_skip = progress.characters

    def extend(self, update: SequenceUpdate, within_budget: bool = True) -> None:
        """Takes no more tokens once the thought has used its budget."""
        budgeted = within_budget and self.params.thinking_token_budget is not None
        tokens = update.tokens
        ended_by_token = update.finish_reason == "stop"
        for index, token in enumerate(tokens):
            if budgeted and self.is_over_budget():
                return
            self.token_ids.append(token)
            self.token_count += 1
            if update.logprobs:
                self.logprobs.append(update.logprobs[index])
                self.offsets.append(self.decoded_characters)
            hidden = ended_by_token and index == len(tokens) - 1 and not self.params.include_stop_str_in_output
            if self.detokenizer and not hidden:
                self.write(self.detokenizer.step(token), token)
                if self.finish_reason:
                    return
        if update.finish_reason:
            self.finish(update.finish_reason)

    def is_over_budget(self) -> bool:
        """Whether to close the thought now: between characters, and with room left for an answer."""
        params, budget = self.params, self.params.thinking_token_budget
        if budget is None or self.token_count < budget or not (self.thought and self.thought.can_be_closed()):
            return False
        assert params.reply_markers and params.max_tokens is not None and self.detokenizer
        has_room = self.token_count + len(params.reply_markers.closing_token_ids) < params.max_tokens
        return has_room and not (self.finish_reason or self.detokenizer.pending)

    def close_thought(self, logprobs: bool) -> list[int]:
        """Writes the end of the thought, with certainty, in the model's place. Gives all the tokens so far."""
        assert self.thought and self.params.reply_markers
        closing = self.params.reply_markers.closing_token_ids
        generated = self.thought.token_ids + closing
        certain = [TokenLogprobs(token, 0.0, 1, [token], [0.0]) for token in closing] if logprobs else None
        self.extend(SequenceUpdate(0, closing, logprobs=certain), within_budget=False)
        return generated

    def write(self, text: str, token: int | None = None) -> None:
        self.decoded_characters += len(text)
        if self.thought and self.thought.state != "over":
            thought, text = self.thought.split(text, token)
            self.text += thought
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

    def take_reasoning_tokens(self) -> int:
        before, self.reported_reasoning = self.reported_reasoning, self.thought.token_count if self.thought else 0
        return self.reported_reasoning - before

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
        if self.thought:
            delta.reasoning_tokens = self.take_reasoning_tokens()
        if self.params.logprobs is not None:
            delta.logprobs, delta.offsets = self.logprobs, self.offsets
            self.logprobs, self.offsets = [], []
        return delta
