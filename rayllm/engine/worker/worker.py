"""Runs the steps of one model on one device."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.models.loader import load_model
from rayllm.engine.ops.batch import advance
from rayllm.engine.ops.plan import AttentionPlan
from rayllm.engine.ops.transfer import upload
from rayllm.engine.sampling.sampler import Sampler
from rayllm.engine.step import Capacity, Step, StepResult
from rayllm.engine.worker.cache import GIB, BlockShape, KVCache, count_blocks
from rayllm.engine.worker.device import choose_device, choose_dtype
from rayllm.engine.worker.graphs import SIZES, Graphs
from rayllm.engine.worker.slots import Rows, Slots
from rayllm.errors import SetupError


@dataclass(frozen=True)
class InFlight:
    tokens: Tensor  # on the host, and valid once `done` is
    done: torch.cuda.Event | None


class Worker:
    """An `Executor`. On a GPU, `submit` only queues work, and `collect` is all that waits."""

    @torch.inference_mode()
    def __init__(self, checkpoint: Checkpoint, settings: EngineConfig) -> None:
        self.device = choose_device(settings)
        self.in_flight: deque[InFlight] = deque()
        try:
            self.set_up(checkpoint, settings)
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"{checkpoint.name} and its cache do not fit in the GPU's free memory. Use more GPUs, or "
                "lower max_num_batched_tokens, max_num_seqs or num_gpu_blocks_override."
            ) from error

    def set_up(self, checkpoint: Checkpoint, settings: EngineConfig) -> None:
        on_gpu = self.device.type == "cuda"
        dtype = choose_dtype(settings, checkpoint, self.device)
        slot_count = settings.max_num_seqs or (1024 if on_gpu else 64)
        step_tokens = settings.max_num_batched_tokens or (8192 if on_gpu else 512)
        self.model = model = load_model(checkpoint, settings, self.device, dtype)
        self.slots = Slots(slot_count, checkpoint.max_model_len, settings.block_size, self.device)
        self.sampler = Sampler(self.slots.tables, model.vocab_size)
        self.plan = None
        if on_gpu and dtype != torch.float32:
            heads = model.heads, model.kv_heads, model.head_size
            self.plan = AttentionPlan(*heads, settings.block_size, max(step_tokens, *SIZES), self.device)

        shape = BlockShape(model.cached_layers, model.kv_heads, settings.block_size, model.head_size, dtype)
        if on_gpu:
            self.cache = KVCache(shape, 1, 0, self.device)
            self.rehearse(slot_count, step_tokens, checkpoint.max_model_len)
        device_blocks = count_blocks(shape, settings, checkpoint.max_model_len, self.device)
        host_blocks = int(settings.swap_space * GIB) // shape.bytes
        self.cache = KVCache(shape, device_blocks, host_blocks, self.device)
        self.capacity = Capacity(slot_count, step_tokens, settings.block_size, device_blocks, host_blocks)
        graphed = self.plan and not settings.enforce_eager
        self.graphs = Graphs(self.forward, step_tokens, self.device) if graphed else None

    def rehearse(self, slot_count: int, step_tokens: int, max_model_len: int) -> None:
        """Runs a largest step, so that its memory is taken before the cache gets the rest."""
        count = min(slot_count, step_tokens)
        width = min(-(-step_tokens // count), max_model_len)
        starts = np.minimum(np.arange(count + 1) * width, step_tokens + np.arange(-count, 1))
        rows = Rows(np.arange(count), starts, np.ones(count, bool))
        # Sampling with penalties takes a float32 copy of the logits.
        self.sampler.sample(self.model.logits(self.run_eagerly(rows, starts[1:] - 1)).float(), rows.slots)

    @torch.inference_mode()
    def submit(self, step: Step) -> None:
        self.cache.swap(step)
        if step.admissions:
            self.slots.admit(step.admissions)
            self.sampler.admit(step.admissions)
        if step.new_blocks:
            self.slots.add_blocks(step.new_blocks)
        tokens = torch.empty(0, dtype=torch.int32)
        if step.slots:
            rows = self.slots.take_rows(step.slots, step.widths)
            hidden = self.run(rows, wanted=rows.starts[1:][rows.sampling] - 1)
            if len(hidden):
                tokens = self.sampler.sample(self.model.logits(hidden), rows.slots[rows.sampling])
        tokens = tokens.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        self.in_flight.append(InFlight(tokens, done))

    def collect(self) -> StepResult:
        step = self.in_flight.popleft()
        if step.done:
            step.done.synchronize()
        return StepResult(step.tokens.tolist())

    def close(self) -> None:
        """Gives the device's memory back."""
        while self.in_flight:
            self.collect()
        del self.graphs, self.cache, self.model, self.plan, self.sampler, self.slots
        torch.cuda.empty_cache()

    def run(self, rows: Rows, wanted: np.ndarray) -> Tensor:
        """Computes the rows, and gives the hidden states of the wanted tokens."""
        if not (self.graphs and self.graphs.fits(rows)):
            return self.run_eagerly(rows, wanted)
        hidden = self.graphs.replay(rows)
        if len(wanted) == rows.token_count:
            return hidden[: len(wanted)]
        return hidden.index_select(0, upload(wanted, np.int32, self.device))

    def run_eagerly(self, rows: Rows, wanted: np.ndarray) -> Tensor:
        parts = rows.slots, rows.starts, wanted
        slots, starts, chosen = upload(np.concatenate(parts), np.int32, self.device).split([*map(len, parts)])
        return self.forward(
            slots, starts, rows.token_count, chosen if len(wanted) < rows.token_count else None
        )

    def forward(
        self, slots: Tensor, starts: Tensor, token_count: int, wanted: Tensor | None = None
    ) -> Tensor:
        batch = advance(self.slots.tables, slots, starts, token_count, self.plan)
        return self.model.forward(batch, self.cache.device, wanted)
