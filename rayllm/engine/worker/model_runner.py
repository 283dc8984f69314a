"""One rank's share of a model with its cache: rows in, hidden states out."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.layers.aux_hidden_states import AuxHiddenStates
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.ops.cache.batch import prepare_inputs
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.worker.cache import ModelCache
from rayllm.engine.worker.collectives import Transport
from rayllm.engine.worker.cuda_graphs import CudaGraphs
from rayllm.engine.worker.slots import Rows


class ModelRunner:
    """`pipe` joins this rank to its like in the other stages."""

    def __init__(
        self,
        model: Decoder,
        cache: ModelCache,
        dtype: torch.dtype,
        pipe: Transport | None = None,
        aux: AuxHiddenStates | None = None,
    ) -> None:
        self.model = model
        self.cache = cache
        self.dtype = dtype
        self.pipe = pipe
        self.aux = aux
        self.device = cache.tables.tokens.device
        self.graphs: dict[bool, CudaGraphs] = {}  # by whether they apply adapters

    def capture(self, max_tokens: int, adapters: bool) -> None:
        """Call this once the cache has its final size."""
        for adapted in sorted({False, adapters}) if self.cache.on_kernels else ():
            self.graphs[adapted] = CudaGraphs(partial(self.forward, adapted=adapted), max_tokens, self.device)

    def run(self, rows: Rows, wanted: np.ndarray, extras: dict[str, Any] | None = None) -> Tensor:
        """Computes the rows. The last stage gives the hidden states of the wanted tokens.

        `extras` are inputs beside the tokens, for `Batch.shared`. No graph has a place for them.
        """
        wants_all = np.array_equal(wanted, np.arange(rows.token_count))
        if (graphs := self.graphs.get(rows.adapted)) and graphs.fits(rows) and not extras:
            hidden = graphs.replay(rows)
            return hidden[: len(wanted)] if wants_all else hidden[upload(wanted, np.int32, self.device)]
        parts = rows.slots, rows.starts, wanted
        slots, starts, chosen = upload(np.concatenate(parts), np.int32, self.device).split([*map(len, parts)])
        wanted_on_device = None if wants_all else chosen
        return self.forward(slots, starts, rows.token_count, wanted_on_device, rows.adapted, extras, rows.short)

    def predict(self, slots: np.ndarray, num_scheduled_tokens: np.ndarray) -> Tensor:
        """Computes these rows, and gives the logits after each."""
        rows = Rows.of(slots, num_scheduled_tokens)
        return self.model.logits(self.run(rows, rows.starts[1:] - 1))

    def forward(
        self,
        slots: Tensor,
        starts: Tensor,
        token_count: int,
        wanted: Tensor | None = None,
        adapted: bool = False,
        extras: dict[str, Any] | None = None,
        short: bool = False,
    ) -> Tensor:
        batch = prepare_inputs(self.cache.tables, slots, starts, token_count, self.cache.on_kernels, adapted, short)
        self.cache.plan(batch)
        if extras:
            batch.shared.update(extras)
        hidden, aux, layers = None, self.aux, self.model.shard.layers
        if self.pipe and not self.model.embedding:
            hidden = torch.empty(token_count, self.model.hidden_size, dtype=self.dtype, device=self.device)
            self.receive(hidden)
            if aux and aux.has_any_before(layers.start):
                self.receive(aux.buffer[:token_count])
        hidden = self.model.forward(batch, self.cache.layers, wanted, hidden, aux)
        if self.pipe and not self.model.shard.ranks.is_last_stage:
            self.pipe.send(self.own_share(hidden), self.pipe.rank + 1)
            if aux and aux.has_any_before(layers.stop):
                self.pipe.send(self.own_share(aux.buffer[:token_count]), self.pipe.rank + 1)
        return hidden

    def own_share(self, x: Tensor) -> Tensor:
        """The ranks of a stage hold the same activations, so each sends a part over the link between stages."""
        group = self.model.shard.ranks.tensor
        return x.view(-1) if x.numel() % group.size else x.view(group.size, -1)[group.rank]

    def receive(self, x: Tensor) -> None:
        assert self.pipe
        share = self.own_share(x)
        self.pipe.receive(share, self.pipe.rank - 1)
        if len(share) < x.numel():
            x.view(-1).copy_(self.model.shard.ranks.tensor.all_gather(share))
