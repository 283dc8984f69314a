"""From a checkpoint to one rank's `Decoder`."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import torch

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.layers.ranks import Ranks
from rayllm.engine.media.families import family_of
from rayllm.engine.models.builders.decoder import DecoderBuilder
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.lora.targets import LoRATargets
from rayllm.engine.models.quantization import Quantization, find_quantization
from rayllm.engine.models.registry import describe
from rayllm.engine.models.shard import Shard
from rayllm.engine.models.vision_tower import load_tower, needs_tower
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.formats import open_source
from rayllm.engine.weights.inventory import Inventory

WHOLE_MODEL = Ranks()
# Within a multimodal checkpoint.
LANGUAGE_MODEL = "model.language_model.|language_model.model.|language_model.|model.text_model."


def load_model(
    checkpoint: Checkpoint,
    settings: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    ranks: Ranks = WHOLE_MODEL,
) -> Decoder:
    shard = Shard(describe(checkpoint), ranks)
    quantization = find_quantization(checkpoint, settings)
    source = open_source(checkpoint, settings, device)
    with closing(source), Copier(source, device, dtype, ranks.tensor.size * ranks.stages) as copier:
        return build_model(shard, copier, quantization, checkpoint, settings)


def make_loader(shard: Shard, copier: Copier, quantization: Quantization, settings: EngineConfig) -> WeightLoader:
    base = f"{LANGUAGE_MODEL}|{shard.model.names.base}"
    copier.for_decoding = shard.model.causal
    lora_targets = LoRATargets(settings, copier.device, copier.dtype, base)
    return WeightLoader(shard, Inventory(copier.source, base), copier, lora_targets, quantization)


def build_model(
    shard: Shard,
    copier: Copier,
    quantization: Quantization,
    checkpoint: Checkpoint,
    settings: EngineConfig,
    builder: Callable[[WeightLoader, Checkpoint, EngineConfig], DecoderBuilder] = DecoderBuilder,
) -> Decoder:
    loader = make_loader(shard, copier, quantization, settings)
    inventory = loader.inventory
    inventory.excuse(shard.model.quirks.ignored)
    inventory.excuse_other_towers()
    decoder = builder(loader, checkpoint, settings).decoder()
    if checkpoint.vision and needs_tower(family := family_of(checkpoint.vision), shard):
        decoder = replace(decoder, vision_tower=load_tower(family, inventory, copier))
    inventory.check_all_taken()
    return decoder
