"""The examples that use Ray, on the cluster that is at hand."""

import runpy

import httpx
import pytest

from tests.servers import ROOT

pytestmark = pytest.mark.slow


def test_compose(site):
    from ray import serve

    site.start_serve(haproxy=False)
    serve.run(runpy.run_path(str(ROOT / "examples/compose.py"), run_name="__main__")["app"], name="llm")
    with httpx.Client(base_url=site.url, timeout=120) as http:
        assert "Paris" in http.get("/capital", params={"country": "France"}).json()
        assert "Rome" in http.get("/guide", params={"city": "Rome"}).text
        assert http.get("/capital", params={"country": "a " * 9000}).status_code == 400


def test_ray_data(site, capsys):
    runpy.run_path(str(ROOT / "examples/ray_data.py"), run_name="__main__")
    assert "The capital of Japan is Tokyo" in capsys.readouterr().out


def test_rl(site, monkeypatch):
    """The second rollout is on-policy only if the engine has the trainer's new weights."""
    monkeypatch.setattr("sys.argv", ["rl.py", "2"])
    result = runpy.run_path(str(ROOT / "examples/rl.py"), run_name="__main__")
    for actor in "trainer", "rollout":
        result["ray"].kill(result[actor])
    assert result["output"].weight_version == "1" and result["mean"] > 0 and result["gap"] < 0.01
