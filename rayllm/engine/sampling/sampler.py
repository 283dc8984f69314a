"""Holds how each slot samples, and appends what it draws."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.ops.cache.batch import SlotTables
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.ops.sampling.penalties import penalize
from rayllm.engine.ops.sampling.sample import SamplingTables, sample
from rayllm.engine.sampling.constraints import Constraint, Constraints
from rayllm.engine.sampling.grammars import Grammars
from rayllm.engine.sampling.logprobs import PendingLogprobs, gather
from rayllm.engine.sampling.metadata import SamplingMetadata
from rayllm.engine.step import Admission


@dataclass(frozen=True)
class Sampled:
    spans: Tensor  # int32 [3, rows]: each row's slot, and the positions of its first and last new token
    logprobs: PendingLogprobs | None  # of every draw


class Sampler:
    def __init__(self, tables: SlotTables, vocab_size: int, grammars: Grammars) -> None:
        self.tables = tables
        self.vocab_size = vocab_size
        self.device = device = tables.tokens.device
        slots = len(tables.tokens)
        self.draws = SamplingTables(
            settings=torch.zeros(slots, 4, dtype=torch.float32, device=device),
            seeds=torch.zeros(slots, dtype=torch.int64, device=device),
        )
        self.penalties = torch.zeros(slots, 4, dtype=torch.float32, device=device)
        self.penalized = np.zeros(slots, bool)
        self.in_beam = np.zeros(slots, bool)
        self.alternatives = np.full(slots, -1)  # -1 for no logprobs at all
        self.biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by slot: ids and amounts
        self.constraints = Constraints(vocab_size, grammars)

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
        self.draws.seeds[slots] = signed_seeds
        self.draws.settings[slots], self.penalties[slots] = upload(settings, np.float32, self.device).chunk(2, 1)

    def sample(self, logits: Tensor, draws: SamplingMetadata, constrained: dict[int, Constraint]) -> Sampled:
        """Takes a row of logits for each draw, and the constraints of the rows that have one."""
        draw_slots = draws.slots[draws.row]
        slots, rows, later = upload([draw_slots, draws.row, draws.later], np.int64, self.device)
        positions = self.tables.num_computed_tokens[slots]
        if has_drafts := len(draw_slots) > len(draws.slots):
            positions -= later
        processed = self.process(logits, draws, slots, positions, constrained)
        tokens = sample(processed, slots, positions, self.draws)
        if has_drafts:
            spans = self.accept(draws, tokens, slots, rows, positions)
        else:
            spans = torch.stack([slots.int(), positions, positions])
        self.tables.tokens[slots, positions] = tokens
        alternatives = self.alternatives[draw_slots]
        if alternatives.max() < 0:
            return Sampled(spans, None)
        # Logprobs are the model's own. Beams are chosen by them, though, so theirs must obey the controls.
        if processed is not logits and self.in_beam[draw_slots].any():
            logits = processed.where(upload(self.in_beam[draw_slots, None], bool, self.device), logits)
        return Sampled(spans, gather(logits, tokens, alternatives))

    def process(
        self,
        logits: Tensor,
        draws: SamplingMetadata,
        slots: Tensor,
        positions: Tensor,
        constrained: dict[int, Constraint],
    ) -> Tensor:
        penalized = self.penalized[draws.slots].any()
        biased = self.biases and [
            (draw, *self.biases[slot])
            for draw, slot in enumerate(draws.slots[draws.row].tolist())
            if slot in self.biases
        ]
        if not (penalized or biased or constrained):
            return logits
        logits = logits.to(torch.float32, copy=True)
        if biased:
            places = np.concatenate([draw * self.vocab_size + ids for draw, ids, _ in biased])
            amounts = upload(np.concatenate([amounts for *_, amounts in biased]), np.float32, self.device)
            logits.view(-1)[upload(places, np.int64, self.device)] += amounts
        if penalized:
            penalize(logits, slots, positions, self.tables.tokens, self.penalties)
        if constrained:
            self.constraints.apply(logits, draws, constrained)
        return logits

    def accept(self, draws: SamplingMetadata, tokens: Tensor, slots: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """Ends each row at the first draw that differs from its draft. The draws after it are void."""
        row_slots, drafts = upload([draws.slots, draws.drafts], np.int32, self.device)
        ends = self.tables.num_computed_tokens[row_slots]
        misses = positions.where(tokens != self.tables.tokens[slots, positions], ends[rows])
        last = ends.scatter_reduce(0, rows, misses, "amin")
        self.tables.num_computed_tokens[row_slots] = last
        return torch.stack([row_slots, ends - drafts, last])
