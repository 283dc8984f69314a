"""Holds how each slot samples, and appends what it draws."""

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.ops.batch import SlotTables
from rayllm.engine.ops.sample import DrawTables, sample
from rayllm.engine.ops.transfer import upload
from rayllm.engine.step import Admission


class Sampler:
    def __init__(self, tables: SlotTables, vocab_size: int) -> None:
        self.tables = tables
        self.vocab_size = vocab_size
        self.device = tables.tokens.device
        slots = len(tables.tokens)
        self.draws = DrawTables(
            settings=torch.zeros(slots, 4, dtype=torch.float32, device=self.device),
            seeds=torch.zeros(slots, dtype=torch.int64, device=self.device),
        )

    def admit(self, admissions: list[Admission]) -> None:
        params = [admission.params for admission in admissions]
        settings = [(p.temperature, min(max(p.top_k, 0), self.vocab_size), p.top_p, p.min_p) for p in params]
        seeds = np.array([(p.seed or 0) % 2**64 for p in params], np.uint64).view(np.int64)
        slots = upload([admission.slot for admission in admissions], np.int64, self.device)
        self.draws.settings[slots] = upload(settings, np.float32, self.device)
        self.draws.seeds[slots] = upload(seeds, np.int64, self.device)

    def sample(self, logits: Tensor, sampling_slots: np.ndarray) -> Tensor:
        """Draws the next token of each slot from its row of the logits."""
        slots = upload(sampling_slots, np.int64, self.device)
        positions = self.tables.computed[slots]
        tokens = sample(logits, slots, positions, self.draws)
        self.tables.tokens[slots, positions] = tokens
        return tokens
