"""The vision tower and its projector, which are transformers' own modules."""

import re
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayllm.engine.media.families import VisionFamily
from rayllm.engine.models.shard import Shard
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.inventory import Inventory
from rayllm.errors import SetupError

# Where the names of transformers' versions differ.
WRAPPERS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


@dataclass(frozen=True)
class VisionTower:
    module: Any  # transformers' multimodal model, without its language model
    weights: list[Tensor]
    hidden_size: int

    def __call__(self, pixels: dict[str, Tensor]) -> Tensor:
        """Encodes one image. Gives [levels, tokens, hidden]; see `ImageInputs.features`."""
        inputs = {name: tensor.to(self.weights[0].device) for name, tensor in pixels.items()}
        out = self.module.get_image_features(**inputs, return_dict=True)
        levels = [out.pooler_output, *(getattr(out, "deepstack_features", None) or ())]
        levels = [level if isinstance(level, Tensor) else torch.cat([*level]) for level in levels]
        return torch.stack([level.reshape(-1, self.hidden_size) for level in levels])


def needs_tower(family: VisionFamily, shard: Shard) -> bool:
    """Each rank that reads an image's features makes them itself, so nothing travels between ranks."""
    deep_layers = len(getattr(family.config.vision_config, "deepstack_visual_indexes", ()))
    return shard.layers.start < max(deep_layers, 1) or bool(shard.model.per_layer_size)


def load_tower(family: VisionFamily, inventory: Inventory, copier: Copier) -> VisionTower:
    module = empty_tower(family.config, copier.dtype)
    stored_names = {WRAPPERS.sub("", name): name for name in inventory.stored_names}
    weights = {}
    try:
        for name, empty in module.state_dict().items():
            stored = inventory.take(stored_names.get(WRAPPERS.sub("", name), name), *empty.shape)
            weights[name] = copier.place([stored.reshape(-1)], empty.dtype).view(empty.shape)
    except SetupError as error:
        raise SetupError(f"{error} It is part of the vision tower, which language_model_only leaves out.") from None
    module.load_state_dict(weights, assign=True)
    module.to(copier.device).requires_grad_(False).eval()
    return VisionTower(module, [*weights.values()], family.config.text_config.hidden_size)


def empty_tower(config: Any, dtype: torch.dtype) -> Any:
    """Its buffers are computed, and its weights are memory that is never touched."""
    from transformers import AutoModel
    from transformers.initialization import no_init_weights

    config = deepcopy(config)
    config.quantization_config = config.audio_config = None
    # The model's class insists on a language model, so it gets one with next to nothing in it.
    text = config.text_config
    text.num_hidden_layers, text.vocab_size, text.vocab_size_per_layer_input, text.pad_token_id = 0, 1, 1, None
    text.bos_token_id = text.eos_token_id = None
    with no_init_weights():
        module = AutoModel.from_config(config, dtype=dtype)
    delattr(module, "text_model" if hasattr(module, "text_model") else "language_model")
    return module
