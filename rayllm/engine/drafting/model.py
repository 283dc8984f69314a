"""Drafts with a smaller model, which samples with the noise that the target will use.

Its cache lies beside the target's, block for block, and is never trusted: it computes each sequence
from the start, and only once drafts are wanted. So a model that rests costs nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint, open_checkpoint
from rayllm.engine.download import fetch
from rayllm.engine.files import read_json
from rayllm.engine.ops.cache.batch import SlotTables
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.ops.sampling.sample import SamplingTables, sample
from rayllm.engine.sampling.metadata import SamplingMetadata
from rayllm.engine.step import Step
from rayllm.errors import SetupError

Predict = Callable[[np.ndarray, np.ndarray], Tensor]  # (slots, scheduled) -> the logits after each row


class ModelDrafter:
    def __init__(self, predict: Predict, target: SlotTables, own: SlotTables, noise: SamplingTables, budget: int):
        self.predict = predict
        self.target = target
        self.own = own
        self.noise = noise
        self.budget = budget
        self.behind = np.zeros(len(own.tokens), np.int64)  # at most so many of the target's positions it lacks
        self.has_proposed = np.zeros(len(own.tokens), bool)

    def follow(self, step: Step) -> None:
        for admission in step.admissions:
            self.behind[admission.slot] = admission.num_computed_tokens
            self.has_proposed[admission.slot] = False
        # It has read all its drafts but the last, so however many are accepted it lacks one at most.
        slots = step.slots
        self.behind[slots] = np.where(self.has_proposed[slots], 1, self.behind[slots] + step.num_scheduled_tokens)
        self.has_proposed[slots] = np.array(step.proposals) > 0

    def propose(self, metadata: SamplingMetadata) -> None:
        device = self.own.num_computed_tokens.device
        slots = metadata.slots[metadata.proposals > 0]
        on_device, behind = upload([slots, self.behind[slots]], np.int32, device)
        self.own.num_computed_tokens[on_device] = starts = self.target.num_computed_tokens[on_device] - behind
        self.own.committed[on_device] = self.own.committed[on_device].minimum(starts)  # a new sequence has no state
        scheduled = self.behind[slots] + 1
        while scheduled.sum() > self.budget:
            chunk = np.diff(np.minimum(np.cumsum(scheduled - 1), self.budget), prepend=0)
            self.predict(slots[chunk > 0], chunk[chunk > 0])
            scheduled -= chunk
        for made in range(1, metadata.proposals.max() + 1):
            logits = self.predict(slots, scheduled)
            on_device = upload(slots, np.int64, device)
            positions = self.own.num_computed_tokens[on_device]
            self.target.tokens[on_device, positions] = sample(logits, on_device, positions, self.noise)
            slots = metadata.slots[metadata.proposals > made]
            scheduled = np.ones_like(slots)


def own_settings(settings: EngineConfig) -> EngineConfig:
    """What a drafter's own checkpoint takes from the target's settings."""
    dummy = {"load_format": "dummy"} if settings.load_format == "dummy" else {}
    return EngineConfig.parse({"download_dir": settings.download_dir, "hf_token": settings.hf_token, **dummy})


def open_draft_model(name: str, target: Checkpoint, settings: EngineConfig) -> tuple[Checkpoint, EngineConfig]:
    """The draft model, with the settings that it loads by."""
    own = own_settings(settings)
    own = own.model_copy(update={"language_model_only": True})  # to it, an image's tokens are ordinary ones
    own = own.model_copy(update={"max_model_len": min(open_checkpoint(name, own).max_model_len, target.max_model_len)})
    draft = open_checkpoint(name, own)
    vocabularies = read_vocabulary(name, own), read_vocabulary(target.name, settings)
    if draft.vocab_size != target.vocab_size or (all(vocabularies) and vocabularies[0] != vocabularies[1]):
        raise SetupError(
            f"speculative_model {name} has another vocabulary ({draft.vocab_size} tokens) than "
            f"{target.name} ({target.vocab_size}). Choose a model with the same tokenizer, or `ngram`."
        )
    return draft, own


def read_vocabulary(name: str, settings: EngineConfig) -> Any:
    folder = fetch(name, ["tokenizer.json"], settings.revision, settings.download_dir, settings.hf_token)
    path = folder / "tokenizer.json"
    return read_json(path).get("model", {}).get("vocab") if path.exists() else None
