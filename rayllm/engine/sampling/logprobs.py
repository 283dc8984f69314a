"""Logprobs on their way from the device to the host."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rayllm.engine.ops.sampling.logprobs import score_tokens
from rayllm.engine.params import LEAST_LOGPROB
from rayllm.engine.step import Score


@dataclass(frozen=True)
class PendingScores:
    fields: list[Tensor]  # those of `Score`; on the host, and valid once the step is done
    alternatives: np.ndarray

    def read(self) -> list[Score]:
        token_ids, logprobs, ranks, top_ids, top_logprobs = (field.numpy() for field in self.fields)
        columns = (token_ids, np.fmax(logprobs, LEAST_LOGPROB), ranks, top_ids, np.fmax(top_logprobs, LEAST_LOGPROB))
        rows = zip(*(column.tolist() for column in (*columns, self.alternatives)), strict=True)
        return [Score(token, logprob, rank, ids[:n], best[:n]) for token, logprob, rank, ids, best, n in rows]


def score(logits: Tensor, token_ids: Tensor, alternatives: np.ndarray) -> PendingScores:
    fields = token_ids, *score_tokens(logits, token_ids, int(alternatives.max()))
    return PendingScores([field.to("cpu", non_blocking=True) for field in fields], alternatives)
