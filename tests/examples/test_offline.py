"""The examples that need neither a server nor Ray. `serve/` and `deployments/` test the others."""

import runpy

import pytest

from tests.servers import ROOT

EXPECTED = {
    "offline.py": "The capital of France is Paris",
    "streaming.py": "Paris",
    "speculation.py": "one very lost pigeon",
    "adapters.py": "scurvy",
}


@pytest.mark.parametrize(
    "name",
    [name if name == "offline.py" else pytest.param(name, marks=pytest.mark.slow) for name in EXPECTED],
)
def test_an_example(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert EXPECTED[name] in capsys.readouterr().out
