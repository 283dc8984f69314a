import os
import subprocess
import sys

import pytest

from tests.servers import ROOT


@pytest.mark.parametrize("name", ["curl.sh", "openai_client.py", "langchain_client.py"])
def test_an_example(url, key, name):
    arguments = ["sh" if name.endswith(".sh") else sys.executable, ROOT / "examples" / name]
    env = os.environ | {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
    assert "Paris" in subprocess.check_output(arguments, env=env, text=True)


def test_the_retrieval_example_answers_from_a_folder(url, key, tmp_path):
    (tmp_path / "pets.txt").write_text("Rex is a dog.\n\nThe name of the office cat is Biscuit.")
    (tmp_path / "rules.md").write_text("Lunch is at noon.\n\nThe printer is on the second floor.")
    arguments = [sys.executable, ROOT / "examples/rag.py", tmp_path, "What is the name of the office cat?"]
    env = os.environ | {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
    answer, sources = subprocess.check_output(arguments, env=env, text=True).split("Sources: ")
    assert "Biscuit" in answer
    assert sources.startswith("pets.txt")
