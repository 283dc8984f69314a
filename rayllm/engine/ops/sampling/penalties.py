"""Changes logits in place: penalties for tokens seen before, and masks of allowed tokens."""

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels


def penalize(logits: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor, penalties: Tensor) -> None:
    """Penalizes, in float32 logits, the tokens of each row's slot (int64) before its position.

    penalties is float32 [slots, 4]: repetition, frequency, presence, and the prompt's length.
    Repetition counts the prompt too; the other two count only what was generated.
    """
    if logits.is_cuda:
        kernels().penalize(logits, slots, positions, tokens, penalties)
    else:
        penalize_reference(logits, slots, positions, tokens, penalties)


def penalize_reference(logits: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor, penalties: Tensor) -> None:
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        repetition, frequency, presence, prompt_length = penalties[slot].tolist()
        seen = tokens[slot, :position].long()
        row[seen] = torch.where(row[seen] > 0, row[seen] / repetition, row[seen] * repetition)
        generated, counts = seen[int(prompt_length) :].unique(return_counts=True)
        row[generated] -= frequency * counts + presence


def mask_tokens(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """In row rows[i] (int64) of the logits, forbids each token whose bit in masks[i] is clear.

    masks is int32 [len(rows), at least vocabulary / 32], lowest bit first.
    """
    if logits.is_cuda:
        kernels().mask_tokens(logits, rows, masks)
    else:
        mask_tokens_reference(logits, rows, masks)


def mask_tokens_reference(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    bits = masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device) & 1
    logits[rows] = logits[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
