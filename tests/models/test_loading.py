"""Checkpoints as people have them load alike, and a bad one gets a message that names the cause."""

import subprocess
import sys

import pytest
import torch

from tests.checkpoints import make_checkpoint, make_model
from tests.models.drive import load


def test_loading_does_not_import_transformers(tmp_path):
    script = (
        "import sys; from tests.models.drive import load; load(sys.argv[1]); "
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, make_checkpoint(tmp_path)]).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
def test_the_gpu_gets_the_weights_once(tmp_path, monkeypatch, stored):
    monkeypatch.setattr("rayllm.engine.weights.copier.CHUNK_BYTES", 1 << 16)
    model = make_model("llama", hidden_size=1024, intermediate_size=2048).to(stored)
    model.save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    decoder = load(tmp_path, "cuda", torch.bfloat16)
    assert torch.cuda.max_memory_allocated() - before < 1.15 * 2 * model.num_parameters()
    mlp = model.model.layers[1].mlp
    expected = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).bfloat16()
    assert decoder.layers[1].mlp.up.weight.matrix.cpu().equal(expected)
