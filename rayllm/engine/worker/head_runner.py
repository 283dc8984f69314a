"""Drafts with an EAGLE-3 or MTP head. Every rank of the last stage runs its share.

The head computes the target's rows in every step, drafts or not, since the hidden states are gone
afterwards. So its cache is as whole as the target's, in the same blocks, and a prefix hit serves both.
"""

from dataclasses import replace
from enum import Enum, auto
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.drafting.heads.model import DraftHead
from rayllm.engine.layers.aux_hidden_states import AuxHiddenStates
from rayllm.engine.ops.cache.batch import SlotTables, prepare_inputs
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.ops.sampling.sample import SamplingTables, sample
from rayllm.engine.worker.cache import ModelCache
from rayllm.engine.worker.cuda_graphs import SIZES, CudaGraphs
from rayllm.engine.worker.slots import Rows, StepInputs


class Pass(Enum):
    FILL_CACHE = auto()  # the target's rows, where none of them drafts
    FIRST = auto()  # the target's rows, which give the first drafts
    NEXT = auto()  # one position for each row, from the head's own hidden state


def head_tables(target: SlotTables) -> SlotTables:
    """The head's position p reads the token at p + 1. It counts for itself, and its rope has one plain axis."""
    computed, offsets = target.committed.new_zeros(2, len(target.committed))
    return replace(target, tokens=target.tokens[:, 1:], num_computed_tokens=computed, rope_offsets=offsets)


class HeadRunner:
    def __init__(
        self, head: DraftHead, cache: ModelCache, aux: AuxHiddenStates, target: SlotTables, noise: SamplingTables
    ) -> None:
        self.head = head
        self.cache = cache
        self.aux = aux
        self.target = target
        self.noise = noise
        self.device = aux.buffer.device
        self.hidden = aux.buffer.new_zeros(max(len(target.tokens), *SIZES), head.shard.model.hidden_size)
        self.graphs: dict[Pass, CudaGraphs] = {}

    def capture(self, max_tokens: int, max_drafting_rows: int) -> None:
        for kind in Pass if self.cache.on_kernels else ():
            size = max_drafting_rows if kind is Pass.NEXT else max_tokens
            self.graphs[kind] = CudaGraphs(partial(self.forward, kind), size, self.device)

    def catch_up(self) -> None:
        """Goes to the target's positions. Call it before the target computes a step."""
        self.cache.tables.num_computed_tokens.copy_(self.target.num_computed_tokens)

    def run(self, inputs: StepInputs, outcome: Tensor | None) -> None:
        """Computes the step's rows, and writes each row's proposals after the token that was just sampled."""
        proposals = inputs.sampling.proposals
        if outcome is None or not proposals.any():
            self.launch(Pass.FILL_CACHE, inputs.rows)
            return
        order = np.argsort(-proposals, kind="stable")[: np.count_nonzero(proposals)]  # so rows drop off the end
        slots, first_draws = inputs.sampling.slots[order], inputs.logits_indices[inputs.sampling.first[order]]
        rows, on_device, first_draws = upload([order, slots, first_draws], np.int64, self.device)
        _, first, last = outcome[:, :3].index_select(0, rows).T
        hidden = self.launch(Pass.FIRST, inputs.rows, first_draws + (last - first))  # past the accepted drafts
        self.catch_up()
        for made in range(1, proposals.max() + 1):
            count = np.count_nonzero(proposals >= made)
            if made > 1:
                self.hidden[:count] = hidden[:count]
                hidden = self.launch(Pass.NEXT, Rows(slots[:count], np.arange(count + 1), short=inputs.rows.short))
            self.draw(hidden[:count], on_device[:count], last[:count] + made)

    def draw(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> None:
        tokens = sample(self.head.logits(hidden), slots, positions, self.noise)
        self.head.shard.ranks.tensor.broadcast(tokens)  # only the driver knows how each slot samples
        self.target.tokens[slots, positions] = tokens

    def launch(self, kind: Pass, rows: Rows, wanted: Tensor | None = None) -> Tensor:
        if (graphs := self.graphs.get(kind)) and graphs.fits(rows):
            hidden = graphs.replay(rows)
            return hidden if wanted is None else hidden.index_select(0, wanted)
        both = upload(np.concatenate([rows.slots, rows.starts]), np.int32, self.device)
        slots, starts = both.split([len(rows.slots), len(rows.starts)])
        return self.forward(kind, slots, starts, rows.token_count, wanted, rows.short)

    def forward(
        self,
        kind: Pass,
        slots: Tensor,
        starts: Tensor,
        token_count: int,
        wanted: Tensor | None = None,
        short: bool = False,
    ) -> Tensor:
        batch = prepare_inputs(self.cache.tables, slots, starts, token_count, self.cache.on_kernels, short=short)
        hidden = (
            self.hidden[:token_count] if kind is Pass.NEXT else self.head.inputs.project(self.aux.buffer[:token_count])
        )
        if kind is Pass.FILL_CACHE and len(self.head.layers) == 1:  # a later layer's keys need attention
            return self.head.fill_cache(batch, self.cache.layers[0], hidden)
        self.cache.plan(batch)
        return self.head.forward(batch, self.cache.layers, hidden, wanted)

    def profile_run(self, rows: Rows, max_drafting_rows: int) -> None:
        wanted = torch.zeros(max_drafting_rows, dtype=torch.int64, device=self.device)
        self.head.logits(self.launch(Pass.FIRST, rows, wanted))
