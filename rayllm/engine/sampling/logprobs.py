"""Logprobs on their way from the device to the host."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rayllm.engine.ops.sampling.logprobs import gather_logprobs
from rayllm.engine.params import LEAST_LOGPROB
from rayllm.engine.step import TokenLogprobs


@dataclass(frozen=True)
class PendingLogprobs:
    fields: list[Tensor]  # those of `TokenLogprobs`; on the host, and valid once the step is done
    alternatives: np.ndarray

    def read(self) -> list[TokenLogprobs]:
        token_ids, logprobs, ranks, top_ids, top_logprobs = (field.numpy() for field in self.fields)
        columns = (token_ids, np.fmax(logprobs, LEAST_LOGPROB), ranks, top_ids, np.fmax(top_logprobs, LEAST_LOGPROB))
        rows = zip(*(column.tolist() for column in (*columns, self.alternatives)), strict=True)
        return [TokenLogprobs(token, logprob, rank, ids[:n], best[:n]) for token, logprob, rank, ids, best, n in rows]


def gather(logits: Tensor, token_ids: Tensor, alternatives: np.ndarray) -> PendingLogprobs:
    fields = token_ids, *gather_logprobs(logits, token_ids, int(alternatives.max()))
    return PendingLogprobs([field.to("cpu", non_blocking=True) for field in fields], alternatives)
