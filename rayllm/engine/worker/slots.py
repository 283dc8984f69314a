"""Keeps the device's tables of the sequences that run on it."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.models.cache_layout import CacheLayout
from rayllm.engine.ops.attention.plan import is_short
from rayllm.engine.ops.cache.batch import SlotTables
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.ops.sampling.accept import outcome_of
from rayllm.engine.sampling.metadata import SamplingMetadata
from rayllm.engine.step import NO_ADAPTER, Admission, Step


@dataclass(frozen=True)
class Rows:
    """The rows of a forward pass, on the host."""

    slots: np.ndarray
    starts: np.ndarray  # each row's first token, and then the number of tokens
    adapted: bool = False  # whether any has an adapter
    short: bool = False  # see `is_short`

    @classmethod
    def of(
        cls, slots: np.ndarray, num_scheduled_tokens: np.ndarray, adapted: bool = False, short: bool = False
    ) -> "Rows":
        return cls(slots, np.concatenate([[0], num_scheduled_tokens.cumsum()]), adapted, short)

    @property
    def token_count(self) -> int:
        return int(self.starts[-1])


@dataclass(frozen=True)
class StepInputs:
    """A step's rows, and the tokens among them whose logits are needed."""

    rows: Rows
    sampling: SamplingMetadata
    logits_indices: np.ndarray  # a token for each sample
    prompt_indices: np.ndarray  # [3, tokens whose prompt logprobs are wanted]: the token, its slot, the next position


class Slots:
    def __init__(self, count: int, layout: CacheLayout, device: torch.device, rope_switch: int = 0) -> None:
        self.device = device
        self.rope_switch = rope_switch
        limits, zeros = layout.limits, partial(torch.zeros, count, dtype=torch.int32, device=device)
        self.counters = zeros(5).T.contiguous()  # one tensor, so that an admission sets them in one launch
        num_computed_tokens, committed, commits, adapters, rope_offsets = self.counters
        adapters.fill_(NO_ADAPTER)
        self.tables = SlotTables(
            # Every row of an outcome is as long as the longest, so it may reach past the context.
            tokens=zeros(limits.max_model_len + 1 + 2 * limits.max_drafts),
            num_computed_tokens=num_computed_tokens,
            pages=zeros(layout.columns),
            adapters=adapters,
            rope_offsets=rope_offsets,
            commits=commits,
            committed=committed,
            block_size=limits.block_size,
        )
        # On the host:
        self.admitted = np.zeros(count, np.int64)  # the tokens that each came with
        self.logprob_positions = np.zeros(count, np.int64)  # leading ones whose next token's logprob is wanted
        self.prompt_alternatives = np.zeros(count, np.int64)
        self.adapters = np.full(count, NO_ADAPTER)
        self.decoding: tuple[object, StepInputs] | None = None  # the last step's rows, if all were past their prompts

    def update(self, step: Step) -> None:
        if step.admissions:
            self.admit(step.admissions)
        if step.new_pages:
            slots, columns, pages = upload(step.new_pages, np.int32, self.device).T
            self.tables.pages[slots, columns] = pages
        if step.commits:
            slots, positions = upload(step.commits, np.int32, self.device).T
            self.tables.commits[slots] = positions

    def admit(self, admissions: list[Admission]) -> None:
        self.decoding, counters = None, []
        for admission in admissions:
            slot, alternatives, length = admission.slot, admission.params.prompt_logprobs, len(admission.tokens)
            self.admitted[slot] = length
            self.logprob_positions[slot] = 0 if alternatives is None else admission.prompt_length - 1
            self.prompt_alternatives[slot] = alternatives or 0
            self.adapters[slot] = admission.adapter_slot
            rope_offset = self.rope_switch if length > self.rope_switch else 0
            for item in admission.media:
                rope_offset += item.rope_delta
            counters.append((slot, *[admission.num_computed_tokens] * 3, admission.adapter_slot, rope_offset))
        stride = self.tables.tokens.shape[1]
        indices = np.concatenate([a.slot * stride + np.arange(len(a.tokens)) for a in admissions])
        tokens = upload(np.concatenate([np.array(a.tokens, np.int32) for a in admissions]), np.int32, self.device)
        self.tables.tokens.view(-1)[upload(indices, np.int64, self.device)] = tokens
        uploaded = upload(counters, np.int32, self.device).T
        self.counters[:, uploaded[0]] = uploaded[1:]

    def inputs_of(self, step: Step) -> StepInputs:
        """Most steps of decoding have the rows of the one before, and then get the same object."""
        short = is_short(step.num_computed_tokens, step.num_scheduled_tokens)
        key = step.slots, step.num_scheduled_tokens, step.drafts, step.proposals, short
        if self.decoding and self.decoding[0] == key:
            return self.decoding[1]
        inputs = self.make_inputs(step, short)
        all_decode = len(inputs.sampling.slots) == len(step.slots) and not inputs.prompt_indices.size
        self.decoding = (key, inputs) if all_decode else None
        return inputs

    def make_inputs(self, step: Step, short: bool) -> StepInputs:
        slots, computed, scheduled, drafts, proposals = np.array(
            [step.slots, step.num_computed_tokens, step.num_scheduled_tokens, step.drafts, step.proposals]
        )
        rows = Rows.of(slots, scheduled, bool((self.adapters[slots] != NO_ADAPTER).any()), short)
        samples = computed + scheduled >= self.admitted[slots]
        sampling = SamplingMetadata(slots[samples], drafts[samples], proposals[samples])
        logits_indices = rows.starts[1:][samples][sampling.row] - 1 - sampling.later

        wanted = np.clip(self.logprob_positions[slots] - computed, 0, scheduled)
        row = np.repeat(np.arange(len(slots)), wanted)
        offset = np.arange(len(row)) - (wanted.cumsum() - wanted)[row]
        prompt_indices = np.stack([rows.starts[row] + offset, slots[row], computed[row] + offset + 1])
        return StepInputs(rows, sampling, logits_indices, prompt_indices)

    def with_proposals(self, outcome: Tensor) -> Tensor:
        """The outcome of `accept`, with the drafts that were written since."""
        return outcome_of(outcome[:, :3], outcome.shape[1] - 3, self.tables)

    def write_outcome(self, outcome: Tensor) -> None:
        """Makes another rank's changes here."""
        (slots, first, last), tokens = outcome[:, :3].T, outcome[:, 3:]
        indices = first[:, None] + torch.arange(tokens.shape[1], device=self.device)
        self.tables.tokens[slots[:, None], indices] = tokens
        self.tables.num_computed_tokens[slots] = last
