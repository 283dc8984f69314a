"""Sets up all that a worker holds on its device, and gives the memory that is left to the cache."""

from dataclasses import replace

import numpy as np
import torch

from rayllm.config import DEFAULT_MAX_NUM_SEQS, EngineConfig
from rayllm.engine.cache_spec import RecurrentState
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.drafting.drafter import Drafter
from rayllm.engine.drafting.heads.loader import HeadDescription, find_head, load_head, shard_head
from rayllm.engine.drafting.model import ModelDrafter, open_draft_model
from rayllm.engine.drafting.ngram import NgramDrafter
from rayllm.engine.layers.aux_hidden_states import AuxHiddenStates
from rayllm.engine.layers.ranks import Ranks
from rayllm.engine.media.families import family_of
from rayllm.engine.models.architecture import Architecture
from rayllm.engine.models.cache_layout import Limits, Place
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.loader import load_model
from rayllm.engine.models.lora.store import AdapterStore
from rayllm.engine.models.registry import describe
from rayllm.engine.models.shard import Shard
from rayllm.engine.ops.cache.batch import SlotTables
from rayllm.engine.rounding import ceil_div
from rayllm.engine.sampling.grammars import Grammars
from rayllm.engine.sampling.sampler import Sampler
from rayllm.engine.step import Capacity
from rayllm.engine.worker.cache import (
    GIB,
    ModelCache,
    PagePool,
    check_one_sequence_fits,
    count_pages,
    gpu_bytes_left,
    plan_layout,
)
from rayllm.engine.worker.collectives import Transport
from rayllm.engine.worker.cuda_graphs import SIZES
from rayllm.engine.worker.device import choose_device, choose_dtype
from rayllm.engine.worker.head_runner import HeadRunner, head_tables
from rayllm.engine.worker.images import ImageRunner
from rayllm.engine.worker.model_runner import ModelRunner
from rayllm.engine.worker.peers import Peers
from rayllm.engine.worker.pooling import PoolingRunner
from rayllm.engine.worker.sleep import DeviceMemory
from rayllm.engine.worker.slots import Rows, Slots
from rayllm.errors import SetupError

MAX_NUM_BATCHED_TOKENS = {"cuda": 8192, "cpu": 512}
MEMORY_BOUND_TOKENS = {"cuda": 256, "cpu": 64}
NGRAM = ("ngram", "[ngram]")


def token_budget(settings: EngineConfig, device_type: str) -> int:
    return settings.max_num_batched_tokens or MAX_NUM_BATCHED_TOKENS[device_type]


def limits_of(checkpoint: Checkpoint, settings: EngineConfig, device_type: str) -> Limits:
    tokens = token_budget(settings, device_type)
    if checkpoint.pooling and checkpoint.pooling.needs_whole_prompts:  # one that is over the budget runs alone
        tokens = max(tokens, checkpoint.max_model_len)
    if checkpoint.vision:  # a row may pass the budget to finish such an image
        tokens += family_of(checkpoint.vision).max_block
    drafts = settings.num_speculative_tokens if settings.speculative_model else 0
    return Limits(settings.block_size, checkpoint.max_model_len, tokens, drafts)


def find_draft_model(checkpoint: Checkpoint, settings: EngineConfig) -> tuple[Checkpoint, EngineConfig] | None:
    name = settings.speculative_model
    if name and checkpoint.pooling:
        raise SetupError(f"{checkpoint.name} is {checkpoint.pooling.noun}, which has no use for speculative decoding.")
    return open_draft_model(name, checkpoint, settings) if name and not (name in NGRAM or settings.draft_head) else None


def shard_drafter(
    draft: tuple[Checkpoint, EngineConfig] | None, head: HeadDescription | None, ranks: Ranks
) -> Shard | None:
    """Of a drafter that has a cache."""
    return shard_head(head, ranks) if head else draft and Shard(describe(draft[0]), Ranks())


def draft_cost(model: Architecture, device_type: str) -> float:
    """Roughly. A dense model on a GPU checks drafts almost free, while each reads further experts of a mixture."""
    return 0.08 if device_type == "cuda" and not model.experts else 0.25


def gpu_bytes_held(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


class WorkerState:
    def __init__(self, checkpoint: Checkpoint, settings: EngineConfig, peers: Peers, grammars: Grammars):
        self.settings = settings
        self.device = device = choose_device(settings)
        self.dtype = choose_dtype(settings, checkpoint, device)
        self.limits = limits = limits_of(checkpoint, settings, device.type)

        draft, head = find_draft_model(checkpoint, settings), find_head(checkpoint, settings)
        draft_shard, fp8 = shard_drafter(draft, head, peers.ranks), settings.kv_cache_dtype != "auto"
        bytes_before = gpu_bytes_held(device)
        with peers.turn_to_load():
            model = load_model(checkpoint, settings, device, self.dtype, peers.ranks)
        weight_bytes = gpu_bytes_held(device) - bytes_before
        self.memory = DeviceMemory(device)
        self.memory.adopt_weights(model)
        if settings.enable_sleep_mode:
            self.memory.pin_host_memory()
        self.layout = layout = plan_layout(model.shard, draft_shard, self.dtype, fp8, limits)

        slots = peers.least("slots", self.count_slots())
        rope_switch = model.shard.model.rope_switch
        self.slots = Slots(slots, layout, device, rope_switch)
        self.adapters = AdapterStore(model.lora_targets, model.shard.model, settings)
        self.sampler = Sampler(self.slots.tables, checkpoint.vocab_size, grammars)
        own_places = len(model.shard.cache_shapes(peers.ranks.stage))
        self.runners: list[ModelRunner] = []
        aux = self.make_aux(head.aux_layers, model.hidden_size) if head else None
        self.runner = self.add_runner(model, layout.places[:own_places], self.slots.tables, fp8, peers.pipe, aux)
        self.max_draft_position = min(settings.speculative_max_model_len or limits.max_model_len, limits.max_model_len)
        self.drafter = self.make_drafter(draft, layout.places[own_places:]) if peers.is_driver and not head else None
        self.head_runner = self.make_head_runner(head, layout.places[own_places:]) if head and model.head else None
        self.max_drafting_rows = min(slots, MEMORY_BOUND_TOKENS[device.type] // 2)
        self.pooling = checkpoint.pooling and PoolingRunner(checkpoint.pooling, self.runner, self.slots)
        self.images = (
            ImageRunner(family_of(vision), model, device, self.dtype) if (vision := checkpoint.vision) else None
        )

        if device.type == "cuda":
            self.bind_pool(1, 0)
            self.profile_run(min(slots, limits.max_num_batched_tokens))
        pages = peers.least(
            "pages", count_pages(layout, settings, gpu_bytes_left(settings.gpu_memory_utilization, device))
        )
        check_one_sequence_fits(layout, pages, settings)
        host_pages = peers.least("host pages", int(settings.swap_space * GIB) // layout.page_bytes if pages else 0)
        self.bind_pool(pages, host_pages)
        self.capture_graphs()
        self.capacity = Capacity(
            max_num_seqs=slots,
            max_num_batched_tokens=token_budget(settings, device.type),
            block_size=settings.block_size,
            device_pages=pages,
            host_pages=host_pages,
            groups=layout.groups,
            cache_tokens=layout.cache_tokens(pages),
            stages=peers.ranks.stages,
            max_loras=settings.max_loras if settings.enable_lora else 0,
            max_drafts=limits.max_drafts,
            max_draft_position=self.max_draft_position,
            draft_cost=draft_cost(model.shard.model, device.type) if head else 0.0,
            hash_lookahead=1 if head else 0,
            memory_bound_tokens=MEMORY_BOUND_TOKENS[device.type],
            gpu_weight_bytes=weight_bytes,
            rope_switch=rope_switch,
            whole_prompts=bool(checkpoint.pooling and checkpoint.pooling.needs_whole_prompts),
            bidirectional_images=bool(self.images and self.images.family.max_block),
        )

    def count_slots(self) -> int:
        """A slot costs memory in a profile run, so there are no more than recurrent states fit."""
        settings, groups = self.settings, self.layout.groups
        slots = settings.max_num_seqs or DEFAULT_MAX_NUM_SEQS[self.device.type]
        if not (groups and isinstance(groups[-1].spec, RecurrentState)):
            return slots
        pages = count_pages(self.layout, settings, gpu_bytes_left(settings.gpu_memory_utilization, self.device))
        return min(slots, max(pages // groups[-1].pages_per_block, 1))

    @property
    def max_padded_tokens(self) -> int:
        return max(self.limits.max_num_batched_tokens, *SIZES)

    def add_runner(
        self,
        model: Decoder,
        places: list[Place],
        tables: SlotTables,
        fp8: bool,
        pipe: Transport | None = None,
        aux: AuxHiddenStates | None = None,
    ) -> ModelRunner:
        cache = ModelCache(model.shard, self.layout, places, tables, self.dtype, fp8, self.max_padded_tokens)
        self.runners.append(ModelRunner(model, cache, self.dtype, pipe, aux))
        return self.runners[-1]

    def make_aux(self, layers: tuple[int, ...], hidden_size: int) -> AuxHiddenStates:
        shape = self.max_padded_tokens, max(len(layers), 1) * hidden_size
        return AuxHiddenStates(layers, torch.zeros(shape, dtype=self.dtype, device=self.device))

    def make_head_runner(self, description: HeadDescription, places: list[Place]) -> HeadRunner:
        assert self.runner.aux
        head, tables = load_head(description, self.runner.model, self.device, self.dtype), self.slots.tables
        cache = ModelCache(
            head.shard, self.layout, places, head_tables(tables), self.dtype, False, self.max_padded_tokens
        )
        return HeadRunner(head, cache, self.runner.aux, tables, self.sampler.sampling_tables)

    def make_drafter(self, draft: tuple[Checkpoint, EngineConfig] | None, places: list[Place]) -> Drafter | None:
        settings, tables = self.settings, self.slots.tables
        if not draft:
            lookups = settings.ngram_prompt_lookup_min, settings.ngram_prompt_lookup_max
            return NgramDrafter(tables, *lookups) if settings.speculative_model else None
        model = load_model(*draft, self.device, self.dtype)
        self.max_draft_position = min(self.max_draft_position, model.shard.model.rope_switch or draft[0].max_model_len)
        computed, committed, offsets = tables.committed.new_zeros(3, len(tables.committed))
        own = replace(tables, num_computed_tokens=computed, committed=committed, rope_offsets=offsets)
        runner = self.add_runner(model, places, own, fp8=False)
        return ModelDrafter(
            runner.predict, tables, own, self.sampler.sampling_tables, self.limits.max_num_batched_tokens
        )

    def bind_pool(self, pages: int, host_pages: int) -> None:
        self.pool = PagePool(self.layout, pages, host_pages, self.memory.allocate_cache, self.runner.cache.on_kernels)
        for runner in self.runners:
            runner.cache.bind(self.pool.device)
        if self.head_runner:
            self.head_runner.cache.bind(self.pool.device)

    def capture_graphs(self) -> None:
        settings = self.settings
        for runner in () if settings.enforce_eager or not self.layout.groups else self.runners:
            runner.capture(self.limits.max_num_batched_tokens, adapters=settings.enable_lora and runner is self.runner)
        if self.head_runner and not settings.enforce_eager:
            self.head_runner.capture(self.limits.max_num_batched_tokens, self.max_drafting_rows)

    def profile_run(self, count: int) -> None:
        """Runs a largest step, so that its memory is taken before the cache gets the rest."""
        tokens, model = self.limits.max_num_batched_tokens, self.runner.model
        each = min(ceil_div(tokens, count), self.limits.max_model_len)
        starts = np.minimum(np.arange(count + 1) * each, tokens + np.arange(-count, 1))
        torch.cuda.empty_cache()
        if self.pooling:
            self.pooling.pool(Rows(np.arange(count), starts, self.settings.enable_lora), np.ones(count, bool))
            return
        # Logits are the largest tensors. Made first, they leave memory that the layers can use in between.
        self.profile_logits(torch.zeros(count, model.hidden_size, dtype=self.dtype, device=self.device))
        self.profile_logits(self.runner.run(Rows(np.arange(count), starts, self.settings.enable_lora), starts[1:] - 1))
        if self.head_runner:
            self.head_runner.profile_run(Rows(np.arange(count), starts), self.max_drafting_rows)
        if self.images:
            self.images.profile_run(self.limits.max_model_len)

    def profile_logits(self, hidden: torch.Tensor) -> None:
        if self.runner.model.head:
            self.runner.model.logits(hidden).float()  # the copy that penalties work on
