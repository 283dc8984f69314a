"""Drafts what followed the last time that the text ended as it does now."""

import numpy as np
import torch
from torch.nn import functional as F

from rayllm.engine.ops.cache.batch import SlotTables
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.sampling.metadata import SamplingMetadata
from rayllm.engine.step import Step


class NgramDrafter:
    def __init__(self, tables: SlotTables, shortest: int, longest: int) -> None:
        self.tables = tables
        self.shortest = shortest
        self.longest = longest
        self.max_computed = np.zeros(len(tables.tokens), np.int64)  # as if every draft were accepted

    def follow(self, step: Step) -> None:
        self.max_computed[step.slots] = np.add(step.num_computed_tokens, step.num_scheduled_tokens)

    def propose(self, metadata: SamplingMetadata) -> None:
        table = self.tables.tokens
        device = self.tables.tokens.device
        wanted = metadata.slots[metadata.proposals > 0]
        slots = upload(wanted, np.int64, device)
        tokens = table[slots, : self.max_computed[wanted].max() + 1]
        last = self.tables.num_computed_tokens[slots, None].long()
        positions = torch.arange(tokens.shape[1], device=device)

        # endings[row, place] is the stretch of tokens that ends there, the latest first.
        endings = F.pad(tokens, (self.longest - 1, 0), value=-1).unfold(1, self.longest, 1).flip(2)
        own = endings.gather(1, last[:, :, None].expand(-1, 1, self.longest))
        lengths = (endings == own).cummin(2).values.sum(2)
        lengths.masked_fill_((positions >= last) | (lengths < self.shortest), 0)
        match = (lengths * len(positions) + positions).masked_fill_(positions >= last, -1).argmax(1, keepdim=True)

        # A match near the end is a loop, which goes round again.
        ahead = torch.arange(int(metadata.proposals.max()), device=device)
        table[slots[:, None], last + 1 + ahead] = tokens.gather(1, match + 1 + ahead % (last - match))
