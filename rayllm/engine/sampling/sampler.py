"""Holds each slot's sampling parameters, and appends its sampled tokens."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.ops.cache.batch import SlotTables
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.ops.sampling.accept import accept
from rayllm.engine.ops.sampling.penalties import penalize
from rayllm.engine.ops.sampling.sample import SamplingTables, sample
from rayllm.engine.sampling.constraints import Constraint, Constraints
from rayllm.engine.sampling.grammars import Grammars
from rayllm.engine.sampling.logprobs import PendingLogprobs, gather
from rayllm.engine.sampling.metadata import SamplingMetadata
from rayllm.engine.step import Admission


@dataclass(frozen=True)
class Sampled:
    outcome: Tensor  # see `accept`
    logprobs: PendingLogprobs | None  # of every sample


class Sampler:
    def __init__(self, tables: SlotTables, vocab_size: int, grammars: Grammars) -> None:
        self.tables = tables
        self.vocab_size = vocab_size
        self.device = device = tables.tokens.device
        slots = len(tables.tokens)
        self.sampling_tables = SamplingTables(
            settings=torch.zeros(slots, 4, dtype=torch.float32, device=device),
            seeds=torch.zeros(slots, dtype=torch.int64, device=device),
        )
        self.penalties = torch.zeros(slots, 4, dtype=torch.float32, device=device)
        self.penalized = np.zeros(slots, bool)
        self.in_beam = np.zeros(slots, bool)
        self.alternatives = np.full(slots, -1)  # -1 for no logprobs at all
        self.biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by slot: ids and amounts
        self.constraints = Constraints(vocab_size, grammars)
        self.uploaded: tuple[SamplingMetadata, Tensor] | None = None  # the next step most likely has the same

    def admit(self, admissions: list[Admission]) -> None:
        settings, seeds = [], []
        for admission in admissions:
            slot, params = admission.slot, admission.params
            penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
            cuts = min(max(params.top_k, 0), self.vocab_size), params.top_p, params.min_p
            settings.append((params.temperature, *cuts, *penalties, admission.prompt_length))
            seeds.append((slot, (params.seed or 0) % 2**64))
            self.penalized[slot] = penalties != (1, 0, 0)
            self.in_beam[slot] = params.use_beam_search
            self.alternatives[slot] = -1 if params.logprobs is None else min(params.logprobs, self.vocab_size)
            self.biases.pop(slot, None)
            if bias := params.logit_bias:
                self.biases[slot] = np.array([*bias]), np.array([*bias.values()])
            self.constraints.admit(admission)
        slots, signed_seeds = upload(np.array(seeds, np.uint64).view(np.int64), np.int64, self.device).T
        self.sampling_tables.seeds[slots] = signed_seeds
        uploaded = upload(settings, np.float32, self.device)
        self.sampling_tables.settings[slots], self.penalties[slots] = uploaded.chunk(2, 1)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, constrained: dict[int, Constraint]) -> Sampled:
        """Takes a row of logits for each sample, and the constraints of the rows that have one."""
        sample_slots = metadata.slots[metadata.row]
        if not self.uploaded or self.uploaded[0] is not metadata:
            self.uploaded = metadata, upload([sample_slots, metadata.row, metadata.later], np.int64, self.device)
        samples = self.uploaded[1]
        slots = samples[0]
        positions = self.tables.num_computed_tokens.index_select(0, slots)
        if len(sample_slots) > len(metadata.slots):
            positions -= samples[2]
        processed = self.process(logits, metadata, slots, positions, constrained)
        tokens = sample(processed, slots, positions, self.sampling_tables)
        outcome = accept(tokens, positions, samples, len(metadata.slots), metadata.max_new_tokens, self.tables)
        alternatives = self.alternatives[sample_slots]
        if alternatives.max() < 0:
            return Sampled(outcome, None)
        # Logprobs are the model's own. Beams are chosen by them, though, so theirs must obey the controls.
        if processed is not logits and self.in_beam[sample_slots].any():
            logits = processed.where(upload(self.in_beam[sample_slots, None], bool, self.device), logits)
        return Sampled(outcome, gather(logits, tokens, alternatives))

    def process(
        self,
        logits: Tensor,
        metadata: SamplingMetadata,
        slots: Tensor,
        positions: Tensor,
        constrained: dict[int, Constraint],
    ) -> Tensor:
        penalized = self.penalized[metadata.slots].any()
        biased = self.biases and [
            (index, *self.biases[slot])
            for index, slot in enumerate(metadata.slots[metadata.row].tolist())
            if slot in self.biases
        ]
        if not (penalized or biased or constrained):
            return logits
        logits = logits.to(torch.float32, copy=True)
        if biased:
            indices = np.concatenate([index * self.vocab_size + ids for index, ids, _ in biased])
            amounts = upload(np.concatenate([amounts for *_, amounts in biased]), np.float32, self.device)
            logits.view(-1)[upload(indices, np.int64, self.device)] += amounts
        if penalized:
            penalize(logits, slots, positions, self.tables.tokens, self.penalties)
        if constrained:
            self.constraints.apply(logits, metadata, constrained)
        return logits
