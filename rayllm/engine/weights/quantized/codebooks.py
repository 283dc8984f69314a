"""Weights whose codes are looked up: SqueezeLLM's in a table for each row, AQLM's in codebooks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.gemm.quantized import BLOCK_INPUTS, Coding, Packed, pack_codes
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.inventory import Inventory
from rayllm.engine.weights.quantized.sliced import Cut, read_fields
from rayllm.errors import SetupError

VECTOR = 8  # inputs that share a code


@dataclass(frozen=True)
class LookedUp(Cut):
    bits: int
    words: Tensor  # [all outputs, words]
    table: Tensor

    def pack(self, pieces: Sequence["LookedUp"], copier: Copier) -> Packed:
        codes = [pack_codes(read_fields(p.words[p.rows], p.bits, p.inputs, copier.device), 4) for p in pieces]
        table = torch.cat([F.pad(piece.table[piece.rows], (0, 16 - (1 << piece.bits))) for piece in pieces])
        return Packed(
            Coding.LOOKED_UP,
            len(self.inputs),
            torch.cat(codes),
            of_rows=table.to(copier.device, copier.dtype),
        )


def squeezellm(inventory: Inventory, name: str, shape: tuple[int, int], bits: int) -> LookedUp:
    if f"{name}.vals" in inventory or f"{name}.full_rows" in inventory:
        raise SetupError(f"{name} has sparse outliers (`vals`), a variant of SqueezeLLM that rayllm does not read.")
    outputs, inputs = shape
    words = inventory.take(f"{name}.qweight", inputs * bits // 32, outputs, dtype=torch.int32)
    table = inventory.take(f"{name}.lookup_table", outputs, 1 << bits)
    return LookedUp(name, range(outputs), range(inputs), bits, words.T, table)


@dataclass(frozen=True)
class Booked(Cut):
    codes: Tensor  # [all outputs, vectors, books]
    books: Tensor  # [books, entries, VECTOR]
    scales: Tensor

    def select_inputs(self, inputs: range) -> "Booked":
        selected = super().select_inputs(inputs)
        selected.check_groups_are_whole(VECTOR, VECTOR * self.codes.shape[1], "in_group_size")
        return selected

    def pack(self, pieces: Sequence["Booked"], copier: Copier) -> Packed:
        inputs, device = self.inputs, copier.device
        stored = [piece.codes[piece.rows, inputs.start // VECTOR : inputs.stop // VECTOR] for piece in pieces]
        codes = torch.cat(stored).to(device).flatten(1).view(torch.int16)
        books = {piece.module: piece.books for piece in pieces}
        sets = torch.cat([torch.full((len(piece.outputs),), [*books].index(piece.module)) for piece in pieces])
        scales = torch.cat([piece.scales[piece.rows] for piece in pieces]).float().cpu()
        return Packed(
            Coding.ONE_BOOK if len(self.books) == 1 else Coding.TWO_BOOKS,
            len(inputs),
            F.pad(codes, (0, -len(inputs) % BLOCK_INPUTS // VECTOR)),
            of_rows=torch.stack([scales, sets.float()], 1).to(device),
            tables=torch.stack([*books.values()]).to(device, copier.dtype),
        )


def aqlm(inventory: Inventory, name: str, shape: tuple[int, int], books: int) -> Booked:
    """One book of 16 bits, or two of 8."""
    outputs, inputs = shape
    kind = torch.int16 if books == 1 else torch.int8
    codes = inventory.take(f"{name}.codes", outputs, inputs // VECTOR, books, dtype=kind)
    vectors = inventory.take(f"{name}.codebooks", books, 1 << 16 // books, 1, VECTOR)
    scales = inventory.take(f"{name}.scales", outputs, 1, 1, 1)
    return Booked(name, range(outputs), range(inputs), codes, vectors[:, :, 0], scales.flatten())
