"""Copies cache pages, within the device or between it and pinned host memory."""

from torch import Tensor

from rayllm.engine.ops.common.extension import kernels


def copy_pages(source: Tensor, target: Tensor, pairs: Tensor, on_kernels: bool) -> None:
    """Copies page pairs[i, 0] to page pairs[i, 1]. Pools are [planes, pages, bytes], and pairs is on the device."""
    if on_kernels:
        kernels().copy_pages(source, target, pairs)
    else:
        taken, given = pairs.cpu().T
        target[:, given] = source[:, taken].to(target.device)
