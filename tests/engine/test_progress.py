"""A first start shows its download and its loading in a log too, with totals."""

import re
from functools import partialmethod

import pytest

from rayllm import LLM
from rayllm.engine import progress
from rayllm.engine.download import fetch
from tests.checkpoints import make_checkpoint


@pytest.fixture(autouse=True)
def no_delay(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_S", 0)


def test_loading(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress.ProgressBar, "__init__", partialmethod(progress.ProgressBar.__init__, mininterval=0))
    make_checkpoint(tmp_path)
    capsys.readouterr()
    LLM(tmp_path, device="cpu").close()
    first, *_, last = re.findall(r"^Loading weights: (\S+) of (\S+) \[.*\]\n", capsys.readouterr().err, re.MULTILINE)
    assert first[1] == "1.25M" and last == ("1.31M", "1.31M")  # the total is the file's, until the end corrects it


def test_a_download_and_then_the_cache(tmp_path, capsys):
    fetch("openai-community/gpt2", ["tokenizer.json"], None, str(tmp_path))
    assert re.search(r"^Download.* of 1\.36M \[.*\]\n", capsys.readouterr().err, re.MULTILINE)
    fetch("openai-community/gpt2", ["tokenizer.json"], None, str(tmp_path))
    assert not capsys.readouterr().err
