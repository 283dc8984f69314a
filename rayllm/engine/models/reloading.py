"""Overwrites a model's weights in place, so that CUDA graphs stay valid.

The loader's own builders make each layer anew, which is then copied into the old one. So the result is a fresh
model's in every family and format, and the memory needed is one layer's, with the embedding and the head.
"""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.layers.decoder_layer import Layer
from rayllm.engine.models.builders.decoder import DecoderBuilder
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.loader import build_model
from rayllm.engine.models.parts import Leaf, leaves
from rayllm.engine.models.quantization import find_quantization
from rayllm.engine.models.registry import describe
from rayllm.engine.weights.copier import Copier, DryCopier
from rayllm.errors import SetupError


def reload_model(model: Decoder, copier: Copier, checkpoint: Checkpoint, settings: EngineConfig) -> None:
    """With a `DryCopier` it changes nothing, and raises what a real run would."""
    writer = Overwriter(dry_run=isinstance(copier, DryCopier))
    quantization = find_quantization(checkpoint, settings)
    built = build_model(model.shard, copier, quantization, checkpoint, settings, partial(Rebuilder, model, writer))
    copier.wait(leaving=0)
    writer.overwrite(model, built, "model")


def check_same_architecture(old: Checkpoint, new: Checkpoint) -> None:
    for ours, theirs in zip(description_of(old), description_of(new), strict=False):
        both_tensors = ours.is_array and theirs.is_array
        if not (ours.value.equal(theirs.value) if both_tensors else form_of(ours) == form_of(theirs)):
            raise SetupError(
                f"The config.json of {new.name} describes another model than the one that runs: its {ours.path[1:]} "
                f"is {theirs.value!r:.100}, and not {ours.value!r:.100}. That needs a new engine."
            )


def description_of(checkpoint: Checkpoint) -> list[Leaf]:
    model = replace(describe(checkpoint), mtp=None)  # a trainer may drop it, and an update leaves it as it is
    return [*(leaf for leaf in leaves(model) if leaf.path != ".vary"), *leaves(model.specs, ".layers")]


class Overwriter:
    def __init__(self, dry_run: bool) -> None:
        self.dry_run = dry_run
        self.sources: dict[int, weakref.ref[Any]] = {}  # by the id of a tensor that has been written

    def overwrite(self, old: Any, new: Any, path: str) -> None:
        # A difference in shape shows in some pair before either walk ends.
        for target, source in zip(leaves(old, path), leaves(new, path), strict=False):
            if target.value is source.value:
                continue
            if target.is_scale and source.is_scale:
                if not self.dry_run:
                    object.__setattr__(target.owner, target.path.rpartition(".")[2], source.value)
            elif form_of(target) != form_of(source):
                raise SetupError(
                    f"The new weights are in another format: {target.path} would be {form_of(source)}, and is "
                    f"{form_of(target)}. That needs a new engine."
                )
            elif target.is_array:
                self.write(target, source.value)

    def write(self, target: Leaf, source: Any) -> None:
        if earlier := self.sources.get(id(target.value)):
            if earlier() is not source:
                raise SetupError("The engine's head is tied to its embedding, and the new weights have two tables.")
            return
        self.sources[id(target.value)] = weakref.ref(source)
        if self.dry_run:
            return
        if isinstance(source, Tensor):
            target.value.copy_(source)
        else:
            target.value[...] = source


def form_of(leaf: Leaf) -> object:
    return (leaf.value.dtype, list(leaf.value.shape)) if leaf.is_array else leaf.value


class Rebuilder(DecoderBuilder):
    def __init__(
        self, model: Decoder, writer: Overwriter, loader: WeightLoader, checkpoint: Checkpoint, settings: EngineConfig
    ) -> None:
        super().__init__(loader, checkpoint, settings)
        self.old_layers = dict(zip(self.shard.layers, model.layers, strict=True))
        self.writer = writer
        for module in self.modules_of_other_stages():
            if module.startswith(f"{self.names.layers}."):
                loader.inventory.release(module)

    def layer(self, index: int, prefix: str | None = None) -> Layer:
        built, module = super().layer(index, prefix), f"{self.names.layers}.{index}"
        self.loader.copier.wait(leaving=0)
        self.writer.overwrite(self.old_layers[index], built, module)
        self.loader.inventory.release(module)
        self.loader.lora_targets.all.clear()  # or the new, empty slots of all layers would pile up
        return self.old_layers[index]
