"""Runs the steps of a model that pools: a row that reaches the end of its prompt gives a vector, and no token."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.layers.encoder_attention import PACKING
from rayllm.engine.layers.pooler import Bags, Pooler
from rayllm.engine.layers.vocabulary import TOKEN_TYPES
from rayllm.engine.ops.attention.packed_attention import Packing
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.pooling_config import PoolingConfig
from rayllm.engine.step import Step, StepResult
from rayllm.engine.worker.model_runner import ModelRunner
from rayllm.engine.worker.slots import Rows, Slots


@dataclass
class PoolingInFlight:
    pooler: Pooler | None
    slots: list[int]
    vectors: Tensor  # on the host, and valid once `done` is
    done: torch.cuda.Event | None
    outcome = None  # no token for other stages to adopt

    @property
    def result(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        vectors = map(self.pooler.finish, self.vectors.numpy()) if self.pooler else ()
        return StepResult([[] for _ in self.slots], pooled=dict(zip(self.slots, vectors, strict=True)))


class PoolingRunner:
    def __init__(self, config: PoolingConfig, runner: ModelRunner, slots: Slots) -> None:
        self.config = config
        self.runner = runner
        self.slots = slots
        self.segments = np.zeros((len(slots.admitted), 2), np.int64)  # by slot; see `Segments`

    def run(self, step: Step) -> PoolingInFlight:
        for admission in step.admissions:
            assert admission.params.pooling is not None
            self.segments[admission.slot] = admission.params.pooling
        slots, computed, scheduled = np.array([step.slots, step.num_computed_tokens, step.num_scheduled_tokens])
        rows = Rows.of(slots, scheduled, adapted=bool((self.slots.adapters[slots] >= 0).any()))
        return self.pool(rows, computed + scheduled >= self.slots.admitted[slots])

    def pool(self, rows: Rows, is_last: np.ndarray) -> PoolingInFlight:
        runner, pooler, slots = self.runner, self.runner.model.pooler, rows.slots[is_last]
        firsts, ends, skipped = rows.starts[:-1][is_last], rows.starts[1:][is_last], self.segments[slots, 0]
        bags = [Bags.of(mode, firsts, ends, skipped) for mode in self.config.modes]
        hidden = runner.run(rows, np.concatenate([own.tokens for own in bags]), self.encoder_inputs(rows))
        vectors = pooler(hidden, bags).to("cpu", non_blocking=True) if pooler and len(slots) else torch.empty(0)
        done = torch.cuda.current_stream().record_event() if runner.device.type == "cuda" else None
        return PoolingInFlight(pooler, slots.tolist(), vectors, done)

    def encoder_inputs(self, rows: Rows) -> dict[str, Any] | None:
        if self.config.is_causal:
            return None
        device, lengths = self.runner.device, np.diff(rows.starts)
        inputs: dict[str, Any] = {PACKING: Packing(rows.starts, upload(rows.starts, np.int32, device))}
        if (second := self.segments[rows.slots, 1]).any():
            boundaries = rows.starts[:-1] + np.where(second, second, lengths)
            inputs[TOKEN_TYPES] = upload(np.arange(rows.token_count) >= boundaries.repeat(lengths), np.int32, device)
        return inputs
