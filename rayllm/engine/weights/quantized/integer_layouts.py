"""How GPTQ, AWQ, Marlin and compressed-tensors store their integers."""

import torch
from torch import Tensor

from rayllm.engine.rounding import ceil_div, round_up
from rayllm.engine.weights.inventory import Inventory
from rayllm.engine.weights.quantized.integers import Integers, Read
from rayllm.engine.weights.quantized.sliced import read_fields

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of its eight outputs


class Module:
    """One projection's tensors. A `group_size` of -1 means the whole row."""

    def __init__(self, inventory: Inventory, name: str, shape: tuple[int, int], bits: int, group_size: int):
        self.inventory = inventory
        self.name = name
        self.outputs, self.inputs = shape
        self.bits = bits
        self.group_size = group_size if group_size > 0 else self.inputs
        self.group_count = ceil_div(self.inputs, self.group_size)

    def has(self, tensor: str) -> bool:
        return f"{self.name}.{tensor}" in self.inventory

    def take(self, tensor: str, *shape: int, dtype: torch.dtype | None = torch.int32) -> Tensor:
        return self.inventory.take(f"{self.name}.{tensor}", *shape, dtype=dtype)

    def words(self, fields: int) -> int:
        return ceil_div(fields * self.bits, 32)

    def along_columns(self, words: Tensor) -> Read:
        return lambda rows, columns, device: read_fields(words[rows.start : rows.stop], self.bits, columns, device)

    def along_outputs(self, words: Tensor) -> Read:
        """For words [columns, outputs]."""
        return lambda rows, columns, device: self.along_columns(words)(columns, rows, device).T

    def middle(self, rows: range, columns: range, device: torch.device) -> Tensor:
        return torch.full((len(rows), len(columns)), 1 << self.bits - 1, device=device)

    def integers(self, qweight: Read, zeros: Read, scales: Tensor, group_tensor: str = "g_idx") -> Integers:
        groups = torch.arange(self.inputs) // self.group_size
        if self.has(group_tensor):
            groups = self.inventory.take_indices(f"{self.name}.{group_tensor}", self.inputs, self.group_count)
        return Integers(self.name, range(self.outputs), range(self.inputs), self.bits, qweight, zeros, scales, groups)


def gptq(module: Module, zero_offset: int) -> Integers:
    """The first version stores each zero less one."""
    qweight = module.along_columns(module.take("qweight", module.words(module.inputs), module.outputs).T)
    stored = module.along_outputs(module.take("qzeros", module.group_count, module.words(module.outputs)))
    scales = module.take("scales", module.group_count, module.outputs, dtype=None).T
    return module.integers(qweight, lambda *where: (stored(*where).int() + zero_offset) % (1 << module.bits), scales)


def awq(module: Module) -> Integers:
    def reordered(words: Tensor) -> Read:
        def read(rows: range, columns: range, device: torch.device) -> Tensor:
            whole = range(rows.start // 8 * 8, round_up(rows.stop, 8))
            fields = module.along_outputs(words)(whole, columns, device).unflatten(0, (-1, 8))
            return fields[:, AWQ_NIBBLES].flatten(0, 1)[rows.start % 8 :][: len(rows)]

        return read

    qweight = reordered(module.take("qweight", module.inputs, module.outputs // 8))
    zeros = reordered(module.take("qzeros", module.group_count, module.outputs // 8))
    return module.integers(qweight, zeros, module.take("scales", module.group_count, module.outputs, dtype=None).T)


def marlin(module: Module) -> Integers:
    """128 words are a tile of 16 inputs by 64 outputs, in the order of mma's operands."""
    tiles = module.take("B", module.inputs // 16, 2 * module.outputs)

    def qweight(rows: range, columns: range, device: torch.device) -> Tensor:
        of_columns = tiles[columns.start // 16 : ceil_div(columns.stop, 16)]
        words = of_columns[:, rows.start // 64 * 128 : ceil_div(rows.stop, 64) * 128]
        fields = read_fields(words, 4, range(8 * words.shape[1]), device)
        # Within a tile, by what each place adds: output 1, input 2, output 16, input 1, output 8, input 8.
        ordered = fields.view(len(words), -1, 8, 4, 4, 2, 2, 2).permute(1, 4, 6, 2, 0, 7, 3, 5)
        whole = ordered.reshape(-1, 16 * len(words))
        return whole[rows.start % 64 :, columns.start % 16 :][: len(rows), : len(columns)]

    stored = module.take("s", module.group_count, module.outputs, dtype=None)
    scales = stored.reshape(-1, 8, 8, 1) if module.group_count > 1 else stored.reshape(-1, 4, 4, 2)
    module.inventory.excuse([f"{module.name}.workspace"])
    return module.integers(qweight, module.middle, scales.transpose(1, 2).reshape(stored.shape).T)


def compressed(module: Module, symmetric: bool) -> Integers:
    qweight = module.along_columns(module.take("weight_packed", module.outputs, module.words(module.inputs)))
    zeros: Read = module.middle
    if not symmetric:
        stored = module.take("weight_zero_point", module.words(module.outputs), module.group_count)
        zeros = module.along_outputs(stored.T)
    module.inventory.excuse([f"{module.name}.weight_shape", f"{module.name}.weight_zero_point"])
    scales = module.take("weight_scale", module.outputs, module.group_count, dtype=None)
    return module.integers(qweight, zeros, scales, "weight_g_idx")


def signed_bytes(module: Module, per_tensor: bool) -> Integers:
    """W8A8, of which only the weights' quantization is kept."""
    stored = module.take("weight", module.outputs, module.inputs, dtype=torch.int8)

    def qweight(rows: range, columns: range, device: torch.device) -> Tensor:
        return stored[rows.start : rows.stop, columns.start : columns.stop].to(device).view(torch.uint8) ^ 0x80

    shape = module.outputs, module.group_count
    scales = module.inventory.take_scales(f"{module.name}.weight_scale", *([] if per_tensor else shape))
    module.inventory.excuse([f"{module.name}.input_scale", f"{module.name}.input_zero_point"])
    return module.integers(qweight, module.middle, scales.expand(shape))
