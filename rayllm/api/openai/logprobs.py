"""The three shapes in which logprobs are sent."""

from msgspec import Raw

from rayllm.api.body import Json
from rayllm.api.wire import json_list
from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.engine.step import TokenLogprobs


class Speller:
    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self.tokenizer = tokenizer
        self.as_ids = as_ids

    def text(self, token: int) -> str:
        return f"token_id:{token}" if self.as_ids or not self.tokenizer else self.tokenizer.token_text(token)

    def entry(self, token: int, logprob: float) -> Json:
        raw = self.tokenizer.token_bytes(token) if self.tokenizer else b""
        return {"token": self.text(token), "logprob": logprob, "bytes": list(raw)}

    def for_chat(self, scores: list[TokenLogprobs]) -> list[Json] | Raw:
        return json_list(
            self.entry(score.token_id, score.logprob)
            | {"top_logprobs": [*map(self.entry, score.top_ids, score.top_logprobs)]}
            for score in scores
        )

    def for_completion(self, tokens: list[int], scores: list[TokenLogprobs | None], offsets: list[int]) -> Json:
        return {
            "tokens": json_list(map(self.text, tokens)),
            "token_logprobs": json_list(score and score.logprob for score in scores),
            "top_logprobs": json_list(score and self.by_text(score) for score in scores),
            "text_offset": offsets,
        }

    def by_text(self, score: TokenLogprobs) -> dict[str, float]:
        """Of two ids that are spelt alike, the likelier stays."""
        best: dict[str, float] = {}
        for token, logprob in zip([*score.top_ids, score.token_id], [*score.top_logprobs, score.logprob], strict=True):
            best.setdefault(self.text(token), logprob)
        return best

    def for_prompt(self, scores: list[TokenLogprobs]) -> list[Json | None] | Raw:
        """vLLM's `prompt_logprobs`."""

        def by_id(score: TokenLogprobs) -> Json:
            ranked = zip(score.top_ids, score.top_logprobs, range(1, len(score.top_ids) + 1), strict=True)
            return {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": self.text(token)}
                for token, logprob, rank in [(score.token_id, score.logprob, score.rank), *ranked]
            }

        return json_list(score and by_id(score) for score in [None, *scores])
