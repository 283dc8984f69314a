"""Log-probabilities of chosen tokens and of the likeliest ones, without a full softmax in memory."""

import numpy as np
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
    ranks, top_ids = np.empty(len(logits), np.int32), np.empty((len(logits), top), np.int32)
    # By rows and in numpy, which on a CPU is several times quicker than torch's comparisons and topk.
    for index, (row, token) in enumerate(zip(logits.cpu().numpy(), token_ids.tolist(), strict=True)):
        ranks[index] = 1 + np.count_nonzero(row[:token] >= row[token]) + np.count_nonzero(row[token:] > row[token])
        if top:
            # Only what reaches the last place is sorted, and stably, which settles ties.
            near = np.flatnonzero(~(row < np.partition(row, -top)[-top]))
            top_ids[index] = near[torch.from_numpy(row[near]).argsort(descending=True, stable=True)[:top].numpy()]
    best, logprobs = torch.from_numpy(top_ids).to(logits.device), logits.log_softmax(1)
    own = logprobs.gather(1, chosen)[:, 0]
    return own, torch.from_numpy(ranks).to(logits.device), best, logprobs.gather(1, best.long())
