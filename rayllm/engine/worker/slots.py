"""Keeps the device's tables of the sequences that stay on it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.ops.cache.batch import SlotTables
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.rounding import ceil_div
from rayllm.engine.sampling.metadata import SamplingMetadata
from rayllm.engine.step import NO_ADAPTER, Admission, Step


@dataclass(frozen=True)
class Rows:
    """The rows of a forward pass, on the host."""

    slots: np.ndarray
    starts: np.ndarray  # each row's first token, and then the number of tokens
    adapted: bool = False  # whether any has an adapter

    @classmethod
    def of(cls, slots: np.ndarray, widths: np.ndarray, adapted: bool = False) -> "Rows":
        return cls(slots, np.concatenate([[0], widths.cumsum()]), adapted)

    @property
    def token_count(self) -> int:
        return int(self.starts[-1])


@dataclass(frozen=True)
class Work:
    """A step's rows, and the tokens among them whose logits are needed."""

    rows: Rows
    draws: SamplingMetadata
    drawing: np.ndarray  # a token for each draw
    scoring: np.ndarray  # [3, tokens of prompts to score]: the token, its slot, and the next position


class Slots:
    def __init__(self, count: int, positions: int, block_size: int, device: torch.device, drafts: int = 0):
        self.device = device
        self.tables = SlotTables(
            # Every row of an outcome is as long as the longest, so it may reach past the context.
            tokens=torch.zeros(count, positions + 1 + 2 * drafts, dtype=torch.int32, device=device),
            num_computed_tokens=torch.zeros(count, dtype=torch.int32, device=device),
            blocks=torch.zeros(count, ceil_div(positions, block_size), dtype=torch.int32, device=device),
            adapters=torch.full((count,), NO_ADAPTER, dtype=torch.int32, device=device),
            block_size=block_size,
        )
        # Within the admitted tokens the host can count for itself, which is all it needs to do.
        self.fed = np.zeros(count, np.int64)
        self.admitted = np.zeros(count, np.int64)
        self.scored = np.zeros(count, np.int64)  # leading positions whose next token is to be scored
        self.prompt_alternatives = np.zeros(count, np.int64)
        self.adapters = np.full(count, NO_ADAPTER)

    def admit(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            slot, alternatives = admission.slot, admission.params.prompt_logprobs
            self.fed[slot], self.admitted[slot] = admission.num_computed_tokens, len(admission.tokens)
            self.scored[slot] = 0 if alternatives is None else admission.prompt_length - 1
            self.prompt_alternatives[slot] = alternatives or 0
            self.adapters[slot] = admission.adapter_slot
        tables, stride = self.tables, self.tables.tokens.shape[1]
        places = np.concatenate([a.slot * stride + np.arange(len(a.tokens)) for a in admissions])
        tokens = upload(np.concatenate([np.array(a.tokens) for a in admissions]), np.int32, self.device)
        tables.tokens.view(-1)[upload(places, np.int64, self.device)] = tokens
        counts = [(admission.slot, admission.num_computed_tokens, admission.adapter_slot) for admission in admissions]
        slots, num_computed_tokens, adapters = upload(counts, np.int32, self.device).T
        tables.num_computed_tokens[slots], tables.adapters[slots] = num_computed_tokens, adapters

    def add_blocks(self, new_blocks: list[tuple[int, int, int]]) -> None:
        slots, indices, blocks = upload(new_blocks, np.int32, self.device).T
        self.tables.blocks[slots, indices] = blocks

    def take(self, step: Step) -> Work:
        slots, widths, drafts, proposals = np.array(
            [step.slots, step.num_scheduled_tokens, step.drafts, step.proposals]
        )
        rows = Rows.of(slots, widths, adapted=bool((self.adapters[slots] != NO_ADAPTER).any()))
        fed = self.fed[slots]
        self.fed[slots] += widths
        samples = fed + widths >= self.admitted[slots]
        draws = SamplingMetadata(slots[samples], drafts[samples], proposals[samples])
        drawing = rows.starts[1:][samples][draws.row] - 1 - draws.later

        scored = np.clip(self.scored[slots] - fed, 0, widths)
        row = np.repeat(np.arange(len(slots)), scored)
        offset = np.arange(len(row)) - (scored.cumsum() - scored)[row]
        return Work(rows, draws, drawing, np.stack([rows.starts[row] + offset, slots[row], fed[row] + offset + 1]))

    def read_outcome(self, spans: Tensor, tokens: int) -> Tensor:
        """What sampling has changed: for each row, its span and then so many tokens from the first on."""
        slots, first = spans[:2, :, None]
        places = first if tokens == 1 else first + torch.arange(tokens, device=self.device)
        return torch.cat([spans.T, self.tables.tokens[slots, places]], dim=1)

    def write_outcome(self, outcome: Tensor) -> None:
        """Makes another rank's changes here."""
        (slots, first, last), tokens = outcome[:, :3].T, outcome[:, 3:]
        places = first[:, None] + torch.arange(tokens.shape[1], device=self.device)
        self.tables.tokens[slots[:, None], places] = tokens
        self.tables.num_computed_tokens[slots] = last
