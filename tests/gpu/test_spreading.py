import pytest

from benchmarks.shapes import LLAMA_8B, write_model
from rayllm import LLM

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("layers", "spreads"), [(1, False), (6, True)], ids=["2.5 GB", "4.7 GB"])
def test_only_heavy_weights_make_a_batch_spread(tmp_path, layers, spreads):
    model = write_model(tmp_path, LLAMA_8B | {"num_hidden_layers": layers})
    with LLM(model, load_format="dummy", max_model_len=64, num_gpu_blocks_override=16, enforce_eager=True) as llm:
        assert bool(llm.llm_engine.core.scheduler.capacity.step_unit) == spreads
