"""Copies cache blocks between the device and pinned host memory."""

from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels


def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    """Copies block pairs[i, 0] of source to block pairs[i, 1] of target, in every layer.

    Both are [layers, 2, blocks, kv_heads, block_size, size]. pairs is int32, on the cache's device.
    """
    if uses_kernels(source) or uses_kernels(target):
        kernels().copy_blocks(source, target, pairs)
    else:
        taken, given = pairs.cpu().T
        target[:, :, given] = source[:, :, taken].to(target.device)
