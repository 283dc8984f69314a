import pytest
import torch

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.models.quantization import find_quantization
from rayllm.engine.ops.common.extension import has_hopper_kernels
from rayllm.engine.ops.elementwise.fp8 import to_fp8
from rayllm.engine.ops.gemm.fp8_linear import RATIO_ROWS, Fp8Matrix
from rayllm.engine.ops.gemm.linear import empty_chunk_major
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.inventory import Inventory
from rayllm.engine.weights.source import Tensors
from tests.models.quantizers import WEIGHTS_ONLY
from tests.ops.compare import noise


def fp8_matrix(rows, inputs, blocks):
    each = 1 if blocks == 1 else RATIO_ROWS
    scales = noise(rows // each, blocks).abs().repeat_interleave(each, 0) / 1000
    return Fp8Matrix.of(to_fp8(noise(rows, inputs, scale=50)), scales)


def load_weight(name, shape, dtype, folder):
    (config, write), source = WEIGHTS_ONLY[name], Tensors()
    stored, matrix = write(*shape)
    source.tensors = {f"m.{key}": tensor for key, tensor in stored.items()}
    config = {"quantization_config": {"quant_method": "squeezellm", **config}}
    quantization = find_quantization(Checkpoint("", folder, config, {}, 0, 0, ()), EngineConfig())
    unread = quantization.read(Inventory(source, ""), "m", shape)
    with Copier(source, torch.device("cuda", 0), dtype) as copier:
        return unread.concatenate([unread], copier), matrix.cuda()


def chunk_major(weight):
    if not has_hopper_kernels():
        pytest.skip("only Hopper's kernels take this layout")
    laid_out = empty_chunk_major(*weight.shape, weight.dtype, weight.device)
    return laid_out.copy_(weight.view(laid_out.shape))
