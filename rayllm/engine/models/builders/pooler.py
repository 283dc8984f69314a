"""Builds what follows the last layer of an embedder, a classifier or a reranker."""

from collections.abc import Callable, Mapping
from contextlib import closing

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.layers.linear import Linear
from rayllm.engine.layers.pooler import Pooler, PoolerLayer
from rayllm.engine.models.builders.vocabulary import VocabularyBuilder
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.pooling_config import DenseModule
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.formats import open_module
from rayllm.engine.weights.inventory import Inventory
from rayllm.engine.weights.weight import Dense
from rayllm.errors import SetupError

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}


def build_pooler(loader: WeightLoader, checkpoint: Checkpoint, settings: EngineConfig) -> Pooler:
    pooling, model, inventory = checkpoint.pooling, loader.shard.model, loader.inventory
    assert pooling
    if pooling.answer_token_ids:
        return Pooler([], (answer_weights(loader, pooling.answer_token_ids), np.zeros(1, np.float32)))
    if not pooling.has_head:
        return Pooler([dense_module(loader, module, checkpoint, settings) for module in pooling.dense], None)
    style, hidden, layers = model.classifier, model.hidden_size, []
    if style.dense:
        linear = load_linear(inventory, loader.copier, style.dense, (hidden, hidden), style.dense_bias)
        layers = [PoolerLayer(linear, ACTIVATIONS[style.activation], loader.norm(style.norm) if style.norm else None)]
    weight = inventory.take(f"{style.out}.weight", pooling.size, hidden)
    bias = inventory.take(f"{style.out}.bias", pooling.size) if style.bias else torch.zeros(pooling.size)
    return Pooler(layers, (on_host(weight), on_host(bias)))


def answer_weights(loader: WeightLoader, token_ids: tuple[int, ...]) -> np.ndarray:
    """The difference of two logits needs only the difference of two rows of the head."""
    model = loader.shard.model
    is_linear = not (model.logit_cap or model.head_bias or model.names.projections or model.quirks.unit_head_rows)
    if not is_linear or not all(0 <= token < model.vocab_size for token in token_ids):
        raise SetupError("LogitScore needs token ids of the vocabulary, and a head that is one plain matrix.")
    rows = on_host(VocabularyBuilder(loader).token_table(model.names.head, model.names.embedding)[list(token_ids)])
    return (rows[:1] - rows[1:].sum(0)) * np.float32(model.logit_scale)


def dense_module(
    loader: WeightLoader, module: DenseModule, checkpoint: Checkpoint, settings: EngineConfig
) -> PoolerLayer:
    if module.activation not in ACTIVATIONS:
        raise SetupError(f"{module.path} ends in {module.activation}. rayllm implements: {', '.join(ACTIVATIONS)}.")
    copier, shape = loader.copier, (module.outputs, module.inputs)
    source = copier.source if loader.inventory.is_made_up else open_module(checkpoint, module.path, settings)
    with closing(source):
        linear = load_linear(Inventory(source, ""), copier, "linear", shape, module.bias)
    return PoolerLayer(linear, ACTIVATIONS[module.activation])


def load_linear(inventory: Inventory, copier: Copier, name: str, shape: tuple[int, int], bias: bool) -> Linear:
    """Whole on every rank, and never quantized."""
    weight = Dense.placed(copier.place([inventory.take(f"{name}.weight", *shape)]), copier)
    return Linear(weight, copier.place([inventory.take(f"{name}.bias", shape[0])]) if bias else None)


def on_host(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float32, copy=True).numpy()
