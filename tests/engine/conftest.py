import pytest

from rayllm import LLM
from tests.checkpoints import make_checkpoint

PYTHIA = "EleutherAI/pythia-14m"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def cpu_llm(tiny):
    with LLM(tiny, device="cpu", num_gpu_blocks_override=1024) as llm:
        yield llm


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def llm(request, tiny):
    """In float32 on a CPU, and on the kernels on a GPU."""
    if request.param == "cpu":
        yield request.getfixturevalue("cpu_llm")
    else:
        with LLM(tiny, device="cuda", num_gpu_blocks_override=1024) as llm:
            yield llm


@pytest.fixture(scope="session")
def pythia():
    """Real weights and a real tokenizer, at a tenth of GPT-2's cost."""
    with LLM(PYTHIA, device="cpu") as llm:
        yield llm
