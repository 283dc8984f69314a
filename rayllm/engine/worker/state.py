"""Sets up all that a worker holds on its device, and gives the memory that is left to the cache."""

from dataclasses import replace

import numpy as np
import torch

from rayllm.config import DEFAULT_MAX_NUM_SEQS, EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.drafting.drafter import Drafter
from rayllm.engine.drafting.model import ModelDrafter, open_draft_model
from rayllm.engine.drafting.ngram import NgramDrafter
from rayllm.engine.models.loader import load_model
from rayllm.engine.models.lora.store import AdapterStore
from rayllm.engine.rounding import ceil_div
from rayllm.engine.sampling.grammars import Grammars
from rayllm.engine.sampling.sampler import Sampler
from rayllm.engine.step import Capacity
from rayllm.engine.worker.cache import GIB, HostCache, count_blocks
from rayllm.engine.worker.device import choose_device, choose_dtype
from rayllm.engine.worker.model_runner import ModelRunner
from rayllm.engine.worker.peers import Peers
from rayllm.engine.worker.slots import Rows, Slots

STEP_TOKENS = {"cuda": 8192, "cpu": 512}
CHEAP_TOKENS = {"cuda": 256, "cpu": 64}
STEP_UNIT = 512
# With fewer bytes of weights on a GPU a thin step is cheap, and spreading a batch would only burden the host.
SPREADING_BYTES = 4 * GIB


def gpu_bytes_held(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


class WorkerState:
    def __init__(self, checkpoint: Checkpoint, settings: EngineConfig, peers: Peers, grammars: Grammars):
        self.device = device = choose_device(settings)
        self.dtype = choose_dtype(settings, checkpoint, device)
        slots = settings.max_num_seqs or DEFAULT_MAX_NUM_SEQS[device.type]
        self.step_tokens = settings.max_num_batched_tokens or STEP_TOKENS[device.type]
        drafts = settings.num_speculative_tokens if settings.speculative_model else 0
        context = checkpoint.max_model_len

        bytes_before = gpu_bytes_held(device)
        with peers.turn_to_load():
            model = load_model(checkpoint, settings, device, self.dtype, peers.ranks)
        spreads_batches = gpu_bytes_held(device) - bytes_before >= SPREADING_BYTES
        self.adapters = AdapterStore(model.lora_targets, settings)
        self.slots = Slots(slots, context, settings.block_size, device, drafts)
        self.sampler = Sampler(self.slots.tables, model.vocab_size, grammars)
        self.runner = ModelRunner(model, self.slots.tables, self.dtype, self.step_tokens, peers.pipe)
        self.runners = [self.runner]
        self.draft_positions = min(settings.speculative_max_model_len or context, context)
        self.drafter = self.make_drafter(checkpoint, settings) if peers.is_driver else None

        if device.type == "cuda":
            self.profile_run(min(slots, self.step_tokens), context, settings.enable_lora)
        block_bytes = sum(runner.shape.bytes for runner in self.runners)
        blocks = peers.least("blocks", count_blocks(block_bytes, settings, context, device))
        host_blocks = peers.least("host blocks", int(settings.swap_space * GIB) // self.runner.shape.bytes)
        self.host_cache = HostCache(self.runner.shape, host_blocks, device)
        for runner in self.runners:
            runner.cache = runner.shape.allocate(blocks, device)
            if not settings.enforce_eager:
                runner.capture(adapters=settings.enable_lora and runner is self.runner)
        self.capacity = Capacity(
            slots=slots,
            step_tokens=self.step_tokens,
            block_size=settings.block_size,
            device_blocks=blocks,
            host_blocks=host_blocks,
            stages=peers.ranks.stages,
            adapter_slots=settings.max_loras if settings.enable_lora else 0,
            drafts=drafts,
            draft_positions=self.draft_positions,
            cheap_tokens=CHEAP_TOKENS[device.type],
            step_unit=STEP_UNIT if spreads_batches else 0,
        )

    def make_drafter(self, checkpoint: Checkpoint, settings: EngineConfig) -> Drafter | None:
        tables = self.slots.tables
        if not settings.speculative_model:
            return None
        if settings.speculative_model in ("ngram", "[ngram]"):
            return NgramDrafter(tables, settings.ngram_prompt_lookup_min, settings.ngram_prompt_lookup_max)
        draft, draft_settings = open_draft_model(settings.speculative_model, checkpoint, settings)
        self.draft_positions = min(self.draft_positions, draft.max_model_len)
        own = replace(tables, num_computed_tokens=torch.zeros_like(tables.num_computed_tokens))
        model = load_model(draft, draft_settings, self.device, self.dtype)
        self.runners.append(runner := ModelRunner(model, own, self.dtype, self.step_tokens))
        return ModelDrafter(runner.predict, tables, own.num_computed_tokens, self.sampler.draws, self.step_tokens)

    def profile_run(self, count: int, context: int, adapted: bool) -> None:
        """Runs a largest step, so that its memory is taken before the cache gets the rest."""
        width = min(ceil_div(self.step_tokens, count), context)
        starts = np.minimum(np.arange(count + 1) * width, self.step_tokens + np.arange(-count, 1))
        model = self.runner.model
        torch.cuda.empty_cache()
        # Logits are the largest tensors. Made first, they leave memory that the layers can use in between.
        self.profile_logits(torch.zeros(count, model.hidden_size, dtype=self.dtype, device=self.device))
        self.profile_logits(self.runner.run(Rows(np.arange(count), starts, adapted), starts[1:] - 1))

    def profile_logits(self, hidden: torch.Tensor) -> None:
        if self.runner.model.head:
            self.runner.model.logits(hidden).float()  # the copy that penalties work on
