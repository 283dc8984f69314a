"""Keeps the device's tables of the sequences that stay on it."""

from dataclasses import dataclass

import numpy as np
import torch

from rayllm.engine.ops.batch import SlotTables
from rayllm.engine.ops.transfer import upload
from rayllm.engine.step import Admission


@dataclass(frozen=True)
class Rows:
    """A step's rows, on the host."""

    slots: np.ndarray
    starts: np.ndarray  # each row's first token, and then the number of tokens
    sampling: np.ndarray  # whether the row reaches its sequence's last token

    @property
    def token_count(self) -> int:
        return int(self.starts[-1])


class Slots:
    def __init__(self, count: int, max_model_len: int, block_size: int, device: torch.device) -> None:
        self.device = device
        self.tables = SlotTables(
            tokens=torch.zeros(count, max_model_len + 1, dtype=torch.int32, device=device),
            computed=torch.zeros(count, dtype=torch.int32, device=device),
            blocks=torch.zeros(count, -(-max_model_len // block_size), dtype=torch.int32, device=device),
            block_size=block_size,
        )
        # Admitted tokens that no step has taken yet: all that the host needs to tell who samples.
        self.unfed = np.zeros(count, np.int64)

    def admit(self, admissions: list[Admission]) -> None:
        stride = self.tables.tokens.shape[1]
        places = np.concatenate([a.slot * stride + np.arange(len(a.tokens)) for a in admissions])
        tokens = np.concatenate([np.array(a.tokens, np.int32) for a in admissions])
        self.tables.tokens.view(-1)[upload(places, np.int64, self.device)] = upload(
            tokens, np.int32, self.device
        )
        slots, computed = upload([(a.slot, a.computed) for a in admissions], np.int32, self.device).T
        self.tables.computed[slots] = computed
        for admission in admissions:
            self.unfed[admission.slot] = len(admission.tokens) - admission.computed

    def add_blocks(self, new_blocks: list[tuple[int, int, int]]) -> None:
        slots, indices, blocks = upload(new_blocks, np.int32, self.device).T
        self.tables.blocks[slots, indices] = blocks

    def take_rows(self, row_slots: list[int], row_widths: list[int]) -> Rows:
        slots, widths = np.array(row_slots, np.int64), np.array(row_widths, np.int64)
        self.unfed[slots] -= widths
        return Rows(slots, np.concatenate([[0], widths.cumsum()]), sampling=self.unfed[slots] <= 0)
