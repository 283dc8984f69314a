"""The three shapes in which logprobs are sent."""

from msgspec import Raw

from rayllm.api.body import Json
from rayllm.api.wire import json_list
from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.engine.step import TokenLogprobs


class LogprobFormatter:
    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self.tokenizer = tokenizer
        self.as_ids = as_ids

    def text(self, token: int) -> str:
        return f"token_id:{token}" if self.as_ids or not self.tokenizer else self.tokenizer.token_text(token)

    def entry(self, token: int, logprob: float) -> Json:
        raw = self.tokenizer.token_bytes(token) if self.tokenizer else b""
        return {"token": self.text(token), "logprob": logprob, "bytes": list(raw)}

    def for_chat(self, logprobs: list[TokenLogprobs]) -> list[Json] | Raw:
        return json_list(
            self.entry(position.token_id, position.logprob)
            | {"top_logprobs": [*map(self.entry, position.top_ids, position.top_logprobs)]}
            for position in logprobs
        )

    def for_completion(self, tokens: list[int], logprobs: list[TokenLogprobs | None], offsets: list[int]) -> Json:
        return {
            "tokens": json_list(map(self.text, tokens)),
            "token_logprobs": json_list(position and position.logprob for position in logprobs),
            "top_logprobs": json_list(position and self.by_text(position) for position in logprobs),
            "text_offset": offsets,
        }

    def by_text(self, position: TokenLogprobs) -> dict[str, float]:
        """Of two ids that are spelt alike, the likelier stays."""
        best: dict[str, float] = {}
        for token, logprob in zip(
            [*position.top_ids, position.token_id], [*position.top_logprobs, position.logprob], strict=True
        ):
            best.setdefault(self.text(token), logprob)
        return best

    def for_prompt(self, logprobs: list[TokenLogprobs]) -> list[Json | None] | Raw:
        """vLLM's `prompt_logprobs`."""

        def by_id(position: TokenLogprobs) -> Json:
            ranked = zip(position.top_ids, position.top_logprobs, range(1, len(position.top_ids) + 1), strict=True)
            return {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": self.text(token)}
                for token, logprob, rank in [(position.token_id, position.logprob, position.rank), *ranked]
            }

        return json_list(position and by_id(position) for position in [None, *logprobs])
