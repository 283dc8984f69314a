"""Weights that are scale * (code - zero), with a scale and a zero for each group of a row's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.gemm.dequantize import QUANT_BLOCK_K, QuantFormat, QuantizedMatrix, pack_qweight
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.quantized.sliced import SlicedWeight
from rayllm.engine.weights.weight import QuantizedWeight, Weight

GRANULES = (QUANT_BLOCK_K, 32)  # the kernel takes a scale for each so many inputs

Read = Callable[[range, range, torch.device], Tensor]  # (outputs, columns, device) -> [outputs, columns]


@dataclass(frozen=True)
class Integers(SlicedWeight):
    bits: int
    qweight: Read  # its columns are inputs
    zeros: Read  # its columns are groups
    scales: Tensor  # [all outputs, groups]
    groups: Tensor  # of each of all the inputs

    def select_inputs(self, inputs: range) -> "Integers":
        selected = super().select_inputs(inputs)
        if (self.groups.diff() >= 0).all():  # with act-order, any split cuts every group
            selected.check_groups_are_whole(int((self.groups == 0).sum()), len(self.groups), "group_size")
        return selected

    def concatenate(self, pieces: Sequence["Integers"], copier: Copier) -> Weight:
        """Sorts shuffled inputs into their groups, where that suits all the pieces."""
        order = self.groups[self.columns].argsort(stable=True)
        if find_granule(pieces, slice(None)) or not (granule := find_granule(pieces, order)):
            return QuantizedWeight(self.pack(pieces, copier))
        return QuantizedWeight(pack_in_groups(pieces, order, granule, copier), order.to(copier.device))

    def pack(self, pieces: Sequence["Integers"], copier: Copier) -> QuantizedMatrix:
        granule = find_granule(pieces, slice(None))
        return pack_in_groups(pieces, slice(None), granule, copier) if granule else pack_scattered(pieces, copier)

    def padded_groups(self, order: Tensor | slice) -> Tensor:
        groups = self.groups[self.columns][order].long()
        return torch.cat([groups, groups[-1:].expand(-len(groups) % QUANT_BLOCK_K)])

    def scales_zeros(self, copier: Copier) -> Tensor:
        """[outputs, all groups, 2]"""
        zeros = self.zeros(self.outputs, range(self.scales.shape[1]), copier.device)
        return torch.stack([part.to(copier.device, copier.dtype) for part in (self.scales[self.rows], zeros)], 2)


def find_granule(pieces: Sequence[Integers], order: Tensor | slice) -> int | None:
    groups = torch.stack([piece.padded_groups(order) for piece in pieces])
    return next((size for size in GRANULES if not groups.view(-1, size).diff().any()), None)


def join_codes(pieces: Sequence[Integers], order: Tensor | slice, least_bits: int, device: torch.device) -> Tensor:
    """Codes of three bits take four."""
    bits = next(bits for bits in (2, 4, 8) if bits >= max(least_bits, *(piece.bits for piece in pieces)))
    return torch.cat([pack_qweight(one.qweight(one.outputs, one.inputs, device)[:, order], bits) for one in pieces])


def pack_in_groups(pieces: Sequence[Integers], order: Tensor | slice, granule: int, copier: Copier) -> QuantizedMatrix:
    scales_zeros = torch.cat([piece.scales_zeros(copier)[:, piece.padded_groups(order)[::granule]] for piece in pieces])
    return QuantizedMatrix(
        QuantFormat.INTEGERS, len(pieces[0].inputs), join_codes(pieces, order, 2, copier.device), scales_zeros
    )


def pack_scattered(pieces: Sequence[Integers], copier: Copier) -> QuantizedMatrix:
    device = copier.device
    most = max(piece.scales.shape[1] for piece in pieces)
    scales_zeros = torch.cat(
        [F.pad(piece.scales_zeros(copier), (0, 0, 0, most - piece.scales.shape[1])) for piece in pieces]
    )
    lists = torch.stack([piece.padded_groups(slice(None)) for piece in pieces])
    per_row = torch.repeat_interleave(torch.tensor([len(piece.outputs) for piece in pieces]))
    qweight = join_codes(pieces, slice(None), 4, device)
    return QuantizedMatrix(
        QuantFormat.ACT_ORDER,
        len(pieces[0].inputs),
        qweight,
        scales_zeros,
        per_row.int().to(device),
        lists.int().to(device),
    )
