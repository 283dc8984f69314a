import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from rayllm.engine.ops.common.extension import has_hopper_kernels
from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.gemm import cublas
from rayllm.engine.ops.gemm import linear as gemm
from rayllm.engine.ops.gemm.linear import gated_linear, linear
from rayllm.engine.ops.gemm.tiling import BLOCK_N, Tiling
from tests.ops.compare import assert_rounded, noise
from tests.ops.gemm.weights import chunk_major

pytestmark = pytest.mark.gpu
TOKENS = (1, 7, 16, 33, 64, 65, 130, 257, 700, 2500)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(8, 64), (1000, 576), (4096, 1024), (328, 200)])
def test_a_row_is_right_and_the_same_in_any_batch(dtype, outputs, inputs, has_bias):
    x, weight = noise(max(TOKENS), inputs, dtype=dtype), noise(outputs, inputs, dtype=dtype, scale=0.05)
    bias = noise(outputs, dtype=dtype) if has_bias else None
    whole = linear(x, weight, bias)
    assert_rounded(whole, F.linear(x.double(), weight.double(), bias.double() if has_bias else None))
    for tokens in TOKENS:
        assert linear(x[-tokens:], weight, bias).equal(whole[-tokens:]), tokens
    assert linear(x[:0], weight, bias).shape == (0, outputs)


@pytest.mark.parametrize("activation", Activation)
def test_a_fused_gate_gives_the_bits_of_a_separate_one(dtype, activation):
    weight, bias = noise(2 * 1208, 320, dtype=dtype, scale=0.1), noise(2 * 1208, dtype=dtype)
    for tokens in TOKENS:
        x = noise(tokens, 320, dtype=dtype)
        expected = activate(linear(x, weight, bias), activation, gated=True)
        assert gated_linear(x, weight, bias, activation).equal(expected), tokens


@pytest.mark.parametrize(("cluster", "multicast_weights"), [(1, False), (2, False), (2, True), (4, False)])
@pytest.mark.parametrize("gated", [False, True])
def test_no_tiling_changes_a_bit(monkeypatch, gated, cluster, multicast_weights):
    if not has_hopper_kernels():
        pytest.skip("only Hopper's kernel has tilings")
    x, weight = noise(301, 704, dtype=torch.bfloat16), noise(5008, 704, dtype=torch.bfloat16, scale=0.05)
    gate = Activation.SILU if gated else None
    expected = gemm.hopper_linear(x, weight, None, gate, fresh_weight=False)
    for block_n in BLOCK_N[gated]:
        for rows, depth, stages in (8, 2, 3), (16, 4, 2), (24, 1, 3), (32, 4, 2), (40, 1, 5), (104, 2, 2), (128, 1, 4):
            if (rows + block_n) * depth * stages > 1600:  # more than shared memory holds
                continue
            tiling = Tiling(rows, block_n, depth, stages, cluster, multicast_weights)
            monkeypatch.setattr(gemm, "choose_tiling", lambda *_, chosen=tiling: chosen)
            assert gemm.hopper_linear(x, weight, None, gate, fresh_weight=False).equal(expected), tiling


@pytest.mark.parametrize(("outputs", "inputs"), [(16, 64), (1008, 576), (20000, 1024)])
def test_a_chunk_major_weight_gives_the_same_bits(dtype, outputs, inputs):
    weight, bias = noise(outputs, inputs, dtype=dtype, scale=0.05), noise(outputs, dtype=dtype)
    laid_out = chunk_major(weight)
    for tokens in TOKENS:
        x = noise(tokens, inputs, dtype=dtype)
        assert linear(x, laid_out, bias).equal(linear(x, weight, bias)), tokens
        for gate in Activation.SILU, Activation.GELU:
            assert gated_linear(x, laid_out, bias, gate).equal(gated_linear(x, weight, bias, gate)), tokens


def test_threads_launch_one_kernel_with_different_amounts_of_shared_memory():
    x, weight = noise(64, 1024, dtype=torch.half), noise(256, 1024, dtype=torch.half, scale=0.05)
    whole = linear(x, weight)

    def multiply(tokens):
        return [linear(x[:tokens], weight) for _ in range(300)][-1].equal(whole[:tokens])

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(multiply, range(8, 65, 8)))


def test_cublas_sees_only_the_row_counts_that_gave_the_same_bits(monkeypatch):
    plain, library = F.linear, torch.backends.cuda.preferred_blas_library()
    monkeypatch.setattr(F, "linear", lambda x, weight, bias: plain(x, weight, bias) + (len(x) in (32, 384, 2048)))
    x, weight = noise(max(TOKENS), 40, dtype=torch.half), noise(56, 40, dtype=torch.half)
    whole = cublas.cublas_linear(x, weight, None)
    assert_rounded(whole, x.double() @ weight.double().T)
    for tokens in TOKENS:
        assert cublas.cublas_linear(x[-tokens:], weight, None).equal(whole[-tokens:]), tokens
    assert torch.backends.cuda.preferred_blas_library() == library
    assert torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction


def test_threads_keep_their_cublas_settings_and_leave_none_changed(monkeypatch):
    x, weight = noise(32, 40, dtype=torch.half), noise(24, 40, dtype=torch.half)
    cublas.cublas_linear(x, weight, None)
    matmul = torch.backends.cuda.matmul

    def slow_look_at_the_setting(*_):
        time.sleep(0.02)
        return torch.tensor([matmul.allow_fp16_reduced_precision_reduction])

    monkeypatch.setattr(F, "linear", slow_look_at_the_setting)
    with ThreadPoolExecutor(4) as threads:
        assert not any(threads.map(lambda _: cublas.cublas_linear(x, weight, None), range(4)))
    assert matmul.allow_fp16_reduced_precision_reduction
