"""Which passes the offline benchmark counts. vLLM and the clock are stand-ins."""

import itertools
import sys
from types import SimpleNamespace

import pytest

from benchmarks import offline


@pytest.fixture
def run_vllm(monkeypatch, capsys):
    """Runs the command on a vLLM whose passes take the given seconds and compile the given numbers of kernels."""

    def run(passes, *flags):
        script = itertools.chain([(9, 5), (9, 5)], passes)  # after the first token and the warm-up
        state = SimpleNamespace(now=0, compiles=0)

        class LLM:
            def __init__(self, model, **settings):
                state.settings = settings

            def generate(self, prompts, params, use_tqdm):
                seconds, compiles = next(script)
                state.now += seconds
                state.compiles += compiles
                return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[0] * p.max_tokens)]) for p in params]

            def collective_rpc(self, method):
                return [state.compiles]

        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=LLM, SamplingParams=SimpleNamespace))
        monkeypatch.setattr(offline, "time", SimpleNamespace(perf_counter=lambda: state.now))
        monkeypatch.setattr(sys, "argv", ["offline", "vllm", "model", "--workloads", "batch1", *flags])
        offline.main()
        return capsys.readouterr().out.splitlines()[-1], state.settings

    return run


def test_a_pass_that_compiles_is_run_again(run_vllm):
    line, _ = run_vllm([(8, 2), (4, 0), (1, 1), (2, 0)], "--passes", "2")
    assert line == "batch1 256.0, the best of [128.0, 256.0]; left out for compiling: [64.0, 512.0]"


def test_there_is_no_figure_if_every_pass_compiles(run_vllm):
    line, _ = run_vllm([(1, 1)] * offline.MAX_STALLED_PASSES)
    assert line.startswith("batch1 has no figure")


@pytest.mark.parametrize(
    ("flags", "module"),
    [([], "vllm_compiles"), (["--dummy"], "vllm_weights"), (["--dummy", "--own-weights"], "vllm_compiles")],
)
def test_compiles_are_counted_with_any_weights(run_vllm, flags, module):
    line, settings = run_vllm([(2, 0)], "--passes", "1", *flags)
    assert settings["worker_extension_cls"] == f"benchmarks.{module}.Extension"
    assert line == "batch1 256.0, the best of [256.0]"
