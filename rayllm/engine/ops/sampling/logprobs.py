"""Log-probabilities of chosen tokens and of the likeliest ones, without a full softmax in memory."""

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels

Logprobs = tuple[Tensor, Tensor, Tensor, Tensor]


def gather_logprobs(logits: Tensor, token_ids: Tensor, top: int) -> Logprobs:
    """Gives the tokens' logprobs and ranks [rows], and the likeliest ids and logprobs [rows, top].

    Ids and ranks are int32. Among equal logits the lower id ranks first, and the best rank is 1.
    """
    if not logits.is_cuda:
        return gather_logprobs_reference(logits, token_ids, top)
    logprobs = torch.empty_like(token_ids, dtype=torch.float32)
    ranks = torch.empty_like(token_ids)
    fields = logprobs, ranks, ranks.new_empty(len(ranks), top), logprobs.new_empty(len(ranks), top)
    kernels().gather_logprobs(*fields, logits, token_ids)
    return fields


def gather_logprobs_reference(logits: Tensor, token_ids: Tensor, top: int) -> Logprobs:
    logits, chosen = logits.float(), token_ids.long()[:, None]
    ids = torch.arange(logits.shape[1], device=logits.device)
    own = logits.gather(1, chosen)
    ranks = 1 + ((logits > own) | ((logits == own) & (ids < chosen))).sum(1)
    # Only what reaches the last place is sorted, and stably, which settles ties.
    floors = logits.topk(max(top, 1)).values[:, -1]
    top_ids = chosen.new_empty(len(logits), top)
    for row, floor, best in zip(logits, floors, top_ids, strict=True):
        near = ids[~(row < floor)]
        best.copy_(near[row[near].argsort(descending=True, stable=True)[:top]])
    logprobs = logits.log_softmax(1)
    return logprobs.gather(1, chosen)[:, 0], ranks.int(), top_ids.int(), logprobs.gather(1, top_ids)
