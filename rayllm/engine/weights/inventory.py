"""Hands out a checkpoint's tensors, and refuses one that is missing, misshapen or left over."""

import re
from collections.abc import Iterable

from torch import Tensor

from rayllm.engine.weights.source import Source
from rayllm.errors import SetupError

# Masks and rope tables, which older versions of transformers saved with the weights.
LEFTOVER_BUFFER = re.compile(
    r"\.(inv_freq|cos_cached|sin_cached|masked_bias|causal_mask|embed_positions|slopes)$"
    r"|(^|\.(attn|attention)\.)bias$"
)


class Inventory:
    """Its names leave out the base model's prefix, whether or not the checkpoint's do."""

    def __init__(self, source: Source, base: str) -> None:
        self.source = source
        self.stored_names = {re.sub(f"^({base})", "", name): name for name in source.names}
        self.untaken = {name for name in self.stored_names if not LEFTOVER_BUFFER.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self.stored_names

    def take(self, name: str, *shape: int) -> Tensor:
        stored_name = self.stored_names.get(name, name)
        tensor = self.source.get(stored_name, shape)
        if tensor is None:
            raise SetupError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")
        if tensor.shape != shape:
            raise SetupError(
                f"The tensor {stored_name} is {list(tensor.shape)}, but config.json calls for {list(shape)}."
            )
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise SetupError(
                f"The tensor {stored_name} is {tensor.dtype}, but config.json names no quantization."
            )
        self.untaken.discard(name)
        return tensor

    def excuse(self, modules: Iterable[str]) -> None:
        """Lets the tensors of these modules go untaken."""
        prefixes = tuple(f"{module}." for module in modules)
        self.untaken = {name for name in self.untaken if not name.startswith(prefixes)}

    def check_all_taken(self) -> None:
        if self.untaken:
            names = sorted(self.stored_names[name] for name in self.untaken)
            listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            raise SetupError(f"The checkpoint has tensors that its config.json gives no use for: {listed}.")
