"""The examples that need no server. `serve/test_examples.py` has the others."""

import subprocess
import sys

import pytest

from tests.servers import ROOT, environment

EXPECTED = {
    "offline.py": "The capital of France is Paris",
    "streaming.py": "Paris",
    "speculation.py": "one very lost pigeon",
    "adapters.py": "scurvy",
    "ray_data.py": "The capital of Japan is Tokyo",
}


@pytest.mark.parametrize(
    "name",
    [name if name == "offline.py" else pytest.param(name, marks=pytest.mark.slow) for name in EXPECTED],
)
def test_an_example(tmp_path, name):
    env = environment(tmp_path, RAY_ADDRESS="local")
    run = subprocess.run(
        [sys.executable, ROOT / "examples" / name], capture_output=True, text=True, cwd=tmp_path, env=env
    )
    assert EXPECTED[name] in run.stdout and run.returncode == 0, run.stdout + run.stderr
