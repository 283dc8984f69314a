"""Runs a checkpoint's decoder as the worker does, with threads for ranks, and collects every logit."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.layers.ranks import ALONE, Ranks
from rayllm.engine.models.cache_layout import Limits
from rayllm.engine.models.loader import load_model
from rayllm.engine.ops.cache.batch import prepare_inputs
from rayllm.engine.worker.cache import ModelCache, PagePool, plan_layout
from rayllm.engine.worker.cuda_graphs import CudaGraphs
from rayllm.engine.worker.slots import Rows, Slots

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BLOCK_SIZE = 16
DECODED = 3  # positions at the end of each sequence that go one at a time


class ThreadGroup:
    """On a GPU the threads share one stream, so the order of their launches is the order of the work."""

    custom = None

    def __init__(self, rank, posted, barrier):
        self.rank = rank
        self.size = len(posted)
        self.posted = posted
        self.barrier = barrier

    def all_reduce(self, x):
        return self.exchange(x, lambda parts: torch.stack(parts).sum(0))

    def all_gather(self, x):
        return self.exchange(x, lambda parts: torch.cat(parts, -1))

    def exchange(self, x, combine):
        self.posted[self.rank] = x
        self.barrier.wait()
        combined = combine(self.posted)
        self.barrier.wait()
        return combined


def load(model, device="cpu", dtype=torch.float32, ranks=None, **settings):
    settings = EngineConfig(**settings)
    checkpoint = open_checkpoint(str(model), settings)
    return load_model(checkpoint, settings, torch.device(device), dtype, ranks or Ranks())


def logits_of(
    model, sequences, device="cpu", dtype=torch.float32, ranks=1, stages=1, chunk=11, graphs=False, **settings
):
    """The logits of the sequences, one after another: float32 [positions, vocabulary], on the host."""
    posted = [None] * ranks
    barrier = threading.Barrier(ranks, timeout=60)
    groups = [ThreadGroup(rank, posted, barrier) for rank in range(ranks)] if ranks > 1 else [ALONE]
    pipelines = [
        [load(model, device, dtype, Ranks(group, stage, stages), **settings) for stage in range(stages)]
        for group in groups
    ]
    run = partial(
        drive,
        sequences=sequences,
        device=torch.device(device),
        dtype=dtype,
        chunk=chunk,
        fp8="kv_cache_dtype" in settings,
    )
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(partial(run, graphs=graphs), pipelines))[-1]


def poisoned_cache(stage, layout, tables, dtype, fp8):
    """Each stage moves its own states on."""
    tables = replace(tables, committed=tables.committed.clone())
    cache = ModelCache(stage.shard, layout, layout.places, tables, dtype, fp8, 512)
    allocate = partial(tables.pages.new_empty, dtype=torch.uint8)
    cache.bind(PagePool(layout, tables.pages.numel(), 0, allocate, cache.on_kernels).device.fill_(255))
    return cache


@torch.inference_mode()
def drive(pipeline, sequences, device, dtype, chunk, fp8, graphs):
    last, step_tokens = pipeline[-1], chunk * len(sequences)
    limits = Limits(BLOCK_SIZE, max(map(len, sequences)), chunk, 0)
    layouts = [plan_layout(stage.shard, None, dtype, fp8, limits) for stage in pipeline]
    tables, switch = Slots(len(sequences), layouts[0], device).tables, last.shard.model.rope_switch
    for slot, sequence in enumerate(sequences):
        tables.tokens[slot, : len(sequence)] = torch.tensor(sequence)
        tables.rope_offsets[slot] = switch if len(sequence) > switch else 0
    shuffled = torch.randperm(tables.pages.numel(), generator=torch.Generator().manual_seed(0))
    tables.pages.copy_(shuffled.view_as(tables.pages))
    tables.commits.fill_(limits.max_model_len)
    caches = [poisoned_cache(*own, tables, dtype, fp8) for own in zip(pipeline, layouts, strict=True)]

    def forward(row_slots, starts, token_count, wanted=None, short=False):
        batch = prepare_inputs(tables, row_slots, starts, token_count, caches[0].on_kernels, short=short)
        hidden = None
        for stage, cache in zip(pipeline, caches, strict=True):
            own = replace(batch, tables=cache.tables, shared={})
            cache.plan(own)
            hidden = stage.forward(own, cache.layers, wanted, hidden)
        return hidden

    captured = CudaGraphs(forward, step_tokens, device) if graphs else None
    indices = partial(torch.tensor, dtype=torch.int32, device=device)
    found = [[] for _ in sequences]
    for number, step in enumerate(itertools.zip_longest(*(chunks(len(s), chunk) for s in sequences))):
        running = [slot for slot, count in enumerate(step) if count]
        rows = Rows.of(np.array(running), np.array([step[slot] for slot in running]))
        count = rows.token_count
        if number % 2:  # every other step wants its rows, and wants them backwards
            hidden = forward(indices(rows.slots), indices(rows.starts), count, indices(range(count)[::-1])).flip(0)
        elif captured:
            hidden = captured.replay(rows)[:count]
        else:
            hidden = forward(indices(rows.slots), indices(rows.starts), count)
        for slot, logits in zip(running, last.logits(hidden).split([step[s] for s in running]), strict=True):
            found[slot].append(logits)
    return torch.cat([logits for pieces in found for logits in pieces]).float().cpu()


def chunks(length, chunk):
    prompt = length - DECODED
    return [min(chunk, prompt - start) for start in range(0, prompt, chunk)] + [1] * DECODED


def random_sequences(vocab_size, lengths=(40, 17)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


@torch.inference_mode()
def reference_logits(model, sequences):
    """The same from a model of transformers, one whole sequence at a time."""
    prompts = [torch.tensor([sequence], device=model.device) for sequence in sequences]
    return torch.cat([model(prompt, use_cache=False).logits[0] for prompt in prompts]).float().cpu()


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
