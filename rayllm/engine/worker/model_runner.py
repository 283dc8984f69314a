"""One rank's share of a model with its cache: rows in, hidden states out."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.models.decoder import Decoder
from rayllm.engine.ops.attention.plan import AttentionPlan
from rayllm.engine.ops.cache.batch import SlotTables, prepare_inputs
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.worker.cache import BlockShape
from rayllm.engine.worker.collectives import Transport
from rayllm.engine.worker.cuda_graphs import SIZES, CudaGraphs
from rayllm.engine.worker.slots import Rows


class ModelRunner:
    """`pipe` joins this rank to its like in the other stages."""

    def __init__(
        self,
        model: Decoder,
        tables: SlotTables,
        dtype: torch.dtype,
        step_tokens: int,
        pipe: Transport | None = None,
    ) -> None:
        self.model = model
        self.tables = tables
        self.dtype = dtype
        self.step_tokens = step_tokens
        self.pipe = pipe
        self.device = device = tables.tokens.device
        self.plan = None
        if device.type == "cuda" and dtype != torch.float32:
            heads = model.heads, model.kv_heads, model.head_size
            self.plan = AttentionPlan(*heads, tables.block_size, max(step_tokens, *SIZES), device)
        self.shape = BlockShape(
            len(model.layers),
            model.kv_heads,
            tables.block_size,
            model.head_size,
            torch.uint8 if model.has_fp8_cache else dtype,
        )
        self.cache = self.shape.allocate(1, device)  # enough to rehearse with
        self.graphs: dict[bool, CudaGraphs] = {}  # by whether they apply adapters

    def capture(self, adapters: bool) -> None:
        """Call this once the cache has its final size."""
        for adapted in sorted({False, adapters}) if self.plan else ():
            self.graphs[adapted] = CudaGraphs(partial(self.forward, adapted=adapted), self.step_tokens, self.device)

    def run(self, rows: Rows, wanted: np.ndarray) -> Tensor:
        """Computes the rows. The last stage gives the hidden states of the wanted tokens."""
        wants_all = np.array_equal(wanted, np.arange(rows.token_count))
        if (graphs := self.graphs.get(rows.adapted)) and graphs.fits(rows):
            hidden = graphs.replay(rows)
            return hidden[: len(wanted)] if wants_all else hidden[upload(wanted, np.int32, self.device)]
        parts = rows.slots, rows.starts, wanted
        slots, starts, chosen = upload(np.concatenate(parts), np.int32, self.device).split([*map(len, parts)])
        return self.forward(slots, starts, rows.token_count, None if wants_all else chosen, rows.adapted)

    def predict(self, slots: np.ndarray, widths: np.ndarray) -> Tensor:
        """Computes these rows, and gives the logits after each."""
        rows = Rows.of(slots, widths)
        return self.model.logits(self.run(rows, rows.starts[1:] - 1))

    def forward(
        self,
        slots: Tensor,
        starts: Tensor,
        token_count: int,
        wanted: Tensor | None = None,
        adapted: bool = False,
    ) -> Tensor:
        batch = prepare_inputs(self.tables, slots, starts, token_count, self.plan, adapted)
        hidden = None
        if self.pipe and not self.model.embedding:
            hidden = torch.empty(token_count, self.model.hidden_size, dtype=self.dtype, device=self.device)
            self.pipe.receive(hidden, self.pipe.rank - 1)
        hidden = self.model.forward(batch, self.cache, wanted, hidden)
        if self.pipe and not self.model.head:
            self.pipe.send(hidden, self.pipe.rank + 1)
        return hidden
