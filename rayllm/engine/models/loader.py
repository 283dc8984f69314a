"""From a checkpoint to one rank's `Decoder`."""

from contextlib import closing

import torch

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.layers.ranks import Ranks
from rayllm.engine.models.builders.decoder import DecoderBuilder
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.lora.targets import LoRATargets
from rayllm.engine.models.quantization import Quantization, find_quantization
from rayllm.engine.models.registry import describe
from rayllm.engine.models.shard import Shard
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.formats import open_source
from rayllm.engine.weights.inventory import Inventory

WHOLE_MODEL = Ranks()
LANGUAGE_MODEL = "model.language_model.|language_model.model.|language_model."  # within a multimodal checkpoint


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


def build_model(
    shard: Shard, copier: Copier, quantization: Quantization, checkpoint: Checkpoint, settings: EngineConfig
) -> Decoder:
    base = f"{LANGUAGE_MODEL}|{shard.model.names.base}"
    inventory = Inventory(copier.source, base)
    inventory.excuse(shard.model.quirks.ignored)
    inventory.excuse_other_towers()
    loader = WeightLoader(
        shard, inventory, copier, LoRATargets(settings, copier.device, copier.dtype, base), quantization
    )
    decoder = DecoderBuilder(loader, checkpoint, settings).decoder()
    inventory.check_all_taken()
    return decoder
