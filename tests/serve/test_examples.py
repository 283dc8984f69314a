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
