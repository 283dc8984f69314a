"""A first start shows its download and its loading in a log too, with totals."""

import re

import pytest

from rayllm import LLM
from rayllm.engine import progress
from rayllm.engine.download import fetch
from tests.checkpoints import make_checkpoint


@pytest.fixture(autouse=True)
def no_delay(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_S", 0)


def test_loading(tmp_path, capsys):
    make_checkpoint(tmp_path)
    capsys.readouterr()
    LLM(tmp_path, device="cpu").close()
    assert re.search(r"^Loading weights: \S+ of 1\.31M \[.*\]\n", capsys.readouterr().err, re.MULTILINE)


def test_a_download_and_then_the_cache(tmp_path, capsys):
    fetch("openai-community/gpt2", ["tokenizer.json"], None, str(tmp_path))
    assert re.search(r"^Download.* of 1\.36M \[.*\]\n", capsys.readouterr().err, re.MULTILINE)
    fetch("openai-community/gpt2", ["tokenizer.json"], None, str(tmp_path))
    assert not capsys.readouterr().err
