"""What examples/rag.py makes of a folder before it calls a model. tests/serve runs the rest."""

import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import openai
import pytest


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The script stops at its first call, and the exit holds that call's texts."""
    client = Mock()
    client.embeddings.create = lambda input, **_: sys.exit(input)
    monkeypatch.setattr(openai, "OpenAI", lambda **_: client)
    monkeypatch.setattr(sys, "argv", ["rag.py", str(tmp_path), "Who?"])

    def run():
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(Path(__file__).parents[2] / "examples/rag.py"))
        return stopped.value.code

    return run


def test_a_file_from_windows_is_read(run, tmp_path):
    (tmp_path / "folder.md").mkdir()
    (tmp_path / "folder.md/PETS.TXT").write_bytes("Zoë\r\n\r\nRex".encode("utf-8-sig"))
    assert run() == ["Zoë", "Rex"]


def test_what_cannot_be_read_is_named(run, tmp_path):
    assert f"{tmp_path} is not a folder with text" in run()
    (tmp_path / "pets.txt").write_text("Zoë", "utf-16")
    assert "pets.txt is not UTF-8" in run()
