"""cuBLAS is played, so this needs no GPU."""

from contextlib import nullcontext

import torch
from torch.nn import functional as F

from rayllm.engine.ops.gemm import cublas


def test_a_row_has_the_same_bits_though_cublas_rounds_some_row_counts_differently(monkeypatch):
    def linear(x, weight, bias):
        return (x.double() @ weight.double().T).half() + (len(x) == 384 or len(x) >= 2048)

    monkeypatch.setattr(F, "linear", linear)
    monkeypatch.setattr(cublas, "without_split_k", nullcontext)
    monkeypatch.setattr(cublas, "invariant_rows", {})
    x, weight = torch.randn(8192, 12).half(), torch.randn(20, 12).half()
    expected = linear(x[:1], weight, None)
    for rows in 1, 33, 384, 1024, 2048, 8192:
        actual = cublas.cublas_linear(x[:rows], weight, None)
        assert len(actual) == rows and actual[:1].equal(expected), rows
