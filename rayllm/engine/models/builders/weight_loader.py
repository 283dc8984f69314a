"""Takes norms and projections from a checkpoint, cut for one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from rayllm.engine.layers.linear import Linear
from rayllm.engine.layers.ranks import Group
from rayllm.engine.models.architecture import NormStyle
from rayllm.engine.models.lora.targets import LoRATargets, ModuleSlice
from rayllm.engine.models.quantization import Quantization
from rayllm.engine.ops.elementwise.norm import Norm
from rayllm.engine.ops.gemm.quantized import QuantizedMatrix
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.inventory import Inventory
from rayllm.engine.weights.quantized.fp8 import converted
from rayllm.engine.weights.weight import Dense, LazyWeight
from rayllm.errors import SetupError


@dataclass(frozen=True)
class StoredLinear:
    """A projection, or some of its outputs, still in the checkpoint."""

    weight: LazyWeight
    bias: torch.Tensor | None
    share: ModuleSlice

    def select(self, outputs: range) -> "StoredLinear":
        bias = None if self.bias is None else self.bias[outputs.start : outputs.stop]
        return StoredLinear(self.weight.select_outputs(outputs), bias, replace(self.share, outputs=outputs))


@dataclass(frozen=True)
class WeightLoader:
    inventory: Inventory
    copier: Copier
    group: Group
    style: NormStyle
    lora_targets: LoRATargets
    quantization: Quantization

    def stored(self, name: str, outputs: int, inputs: int, bias: bool, transposed: bool = False) -> StoredLinear:
        take = self.inventory.take
        weight = self.quantization.read(self.inventory, name, (outputs, inputs))
        if weight is None:
            matrix = (
                take(f"{name}.weight", inputs, outputs).T if transposed else take(f"{name}.weight", outputs, inputs)
            )
            weight = self.ordinary(name, matrix)
        elif not bias and f"{name}.bias" in self.inventory and take(f"{name}.bias", outputs).any():
            # Some packers write a bias of zeros for every module.
            raise SetupError(f"The checkpoint has {name}.bias, which its config.json gives no use for.")
        whole = ModuleSlice(name, (outputs, inputs), range(outputs), range(inputs))
        return StoredLinear(weight, take(f"{name}.bias", outputs) if bias else None, whole)

    def ordinary(self, name: str, matrix: torch.Tensor) -> LazyWeight:
        return converted(name, matrix) if self.quantization.converts else Dense(matrix)

    def pack(self, pieces: Sequence[LazyWeight]) -> QuantizedMatrix:
        return alike(pieces).pack(pieces, self.copier)

    def fuse(self, pieces: Sequence[StoredLinear]) -> Linear:
        """One projection on the device, with the outputs of all the pieces."""
        weights = [piece.weight for piece in pieces]
        biases = [piece.bias for piece in pieces if piece.bias is not None]
        bias = self.copier.place(biases) if biases else None
        lora = self.lora_targets.add([piece.share for piece in pieces])
        return Linear(alike(weights).concatenate(weights, self.copier), bias, lora)

    def split_inputs(self, stored: StoredLinear, inputs: range) -> Linear:
        """A projection that takes this rank's inputs, and sums its outputs with the other ranks'."""
        bias = None if self.group.rank else stored.bias
        own = StoredLinear(stored.weight.select_inputs(inputs), bias, replace(stored.share, inputs=inputs))
        return replace(self.fuse([own]), summed_over=self.group)

    def norm(self, name: str, size: int) -> Norm:
        style = self.style
        take = self.inventory.take
        place = self.copier.place
        weight = place([take(f"{name}.weight", size) if style.weight else torch.ones(size)])
        bias = place([take(f"{name}.bias", size)]) if style.bias else None
        return Norm(weight, bias, style.eps, style.centered, style.weight_offset)


def alike(pieces: Sequence[LazyWeight]) -> LazyWeight:
    """Gives the first, once it is sure that all have its format."""
    if len(set(map(type, pieces))) > 1:
        module = next(piece.module for piece in pieces if hasattr(piece, "module"))
        raise SetupError(f"{module} is quantized otherwise than the projections that it is multiplied with.")
    return pieces[0]
