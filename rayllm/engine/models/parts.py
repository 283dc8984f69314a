"""Takes norms and projections from a checkpoint, cut for one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from rayllm.engine.layers.linear import Linear
from rayllm.engine.layers.ranks import Group
from rayllm.engine.models.architecture import NormStyle
from rayllm.engine.models.sites import Share, Sites
from rayllm.engine.ops.norm import Norm
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.inventory import Inventory
from rayllm.engine.weights.weight import Dense, Weight


@dataclass(frozen=True)
class Stored:
    """A projection, or some of its outputs, still in the checkpoint."""

    weight: Weight
    bias: torch.Tensor | None
    share: Share

    def select(self, outputs: range) -> "Stored":
        bias = None if self.bias is None else self.bias[outputs.start : outputs.stop]
        return Stored(self.weight.select_outputs(outputs), bias, replace(self.share, outputs=outputs))


@dataclass(frozen=True)
class Parts:
    inventory: Inventory
    copier: Copier
    group: Group
    style: NormStyle
    sites: Sites

    def stored(self, name: str, outputs: int, inputs: int, bias: bool, transposed: bool = False) -> Stored:
        take = self.inventory.take
        matrix = (
            take(f"{name}.weight", inputs, outputs).T
            if transposed
            else take(f"{name}.weight", outputs, inputs)
        )
        whole = Share(name, (outputs, inputs), range(outputs), range(inputs))
        return Stored(Dense(matrix), take(f"{name}.bias", outputs) if bias else None, whole)

    def fuse(self, pieces: Sequence[Stored]) -> Linear:
        """One projection on the device, with the outputs of all the pieces."""
        weights = [piece.weight for piece in pieces]
        biases = [piece.bias for piece in pieces if piece.bias is not None]
        bias = self.copier.place(biases) if biases else None
        bank = self.sites.add([piece.share for piece in pieces])
        return Linear(weights[0].concatenate(weights, self.copier), bias, bank)

    def split_inputs(self, stored: Stored, inputs: range) -> Linear:
        """A projection that takes this rank's inputs, and sums its outputs with the other ranks'."""
        bias = None if self.group.rank else stored.bias
        own = Stored(stored.weight.select_inputs(inputs), bias, replace(stored.share, inputs=inputs))
        return replace(self.fuse([own]), summed_over=self.group)

    def norm(self, name: str, size: int) -> Norm:
        style, take, place = self.style, self.inventory.take, self.copier.place
        weight = place([take(f"{name}.weight", size) if style.weight else torch.ones(size)])
        bias = place([take(f"{name}.bias", size)]) if style.bias else None
        return Norm(weight, bias, style.eps, style.centered, style.weight_offset)
