"""From a checkpoint to one rank's `Decoder`."""

from contextlib import closing

import torch

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.layers.ranks import Ranks
from rayllm.engine.models.builders.decoder import DecoderBuilder
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.models.config import Config
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.lora.targets import LoRATargets
from rayllm.engine.models.quantization import find_quantization
from rayllm.engine.models.registry import describe
from rayllm.engine.models.shard import Shard
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.formats import open_source
from rayllm.engine.weights.inventory import Inventory

WHOLE_MODEL = Ranks()


def load_model(
    checkpoint: Checkpoint,
    settings: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    ranks: Ranks = WHOLE_MODEL,
) -> Decoder:
    model = describe(Config(checkpoint.config, checkpoint.max_model_len))
    shard = Shard(model, ranks)
    quantization = find_quantization(checkpoint, settings)
    source = open_source(checkpoint, settings, device)
    with closing(source), Copier(source, device, dtype, ranks.tensor.size * ranks.stages) as copier:
        inventory = Inventory(source, model.names.base)
        inventory.excuse(model.quirks.ignored)
        parts = WeightLoader(
            inventory,
            copier,
            ranks.tensor,
            model.norm,
            LoRATargets(settings, device, dtype, model.names.base),
            quantization,
        )
        decoder = DecoderBuilder(shard, parts, checkpoint.max_model_len, settings).decoder()
        inventory.check_all_taken()
    return decoder
