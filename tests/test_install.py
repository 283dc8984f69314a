"""Installed outside the checkout, rayllm serves transformers' text."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

from tests.references import generate, tokenizer_of
from tests.servers import ROOT, SMOLLM2, serve_run, write_config

pytestmark = pytest.mark.slow
PIP = [sys.executable, "-m", "pip"]


def from_a_wheel(folder):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    assert "-py3-none-linux_" in wheel.name
    return wheel, os.environ, bool(shutil.which("nvcc"))


def from_git_without_nvcc(folder):
    (folder / "bin").mkdir()
    for tool in "git", "git-upload-pack", "sh":
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    return f"git+{ROOT.as_uri()}", os.environ | {"PATH": str(folder / "bin")}, False


@pytest.mark.parametrize("source", [from_a_wheel, from_git_without_nvcc])
def test_an_install(tmp_path, source):
    site = tmp_path / "site"
    requirement, env, has_kernels = source(tmp_path)
    log = subprocess.check_output(
        [*PIP, "install", "-v", "--no-deps", "--target", site, requirement], env=env, stderr=subprocess.STDOUT
    )
    assert (site / "rayllm/libkernels.so").exists() == has_kernels
    assert source is from_a_wheel or b"this install is CPU-only" in log
    where = [sys.executable, "-c", "import rayllm; print(rayllm.__file__, end='')"]
    assert Path(
        subprocess.check_output(where, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True)
    ).is_relative_to(site)

    prompt = tokenizer_of(SMOLLM2).encode("The capital of France is")
    config, url = write_config(tmp_path, edit=lambda args: args["models"][0].update(engine={"dtype": "float32"}))
    with serve_run(config, url, tmp_path, cwd=tmp_path, PYTHONPATH=str(site)):
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").completions.create
        ask = {"model": "smollm2", "prompt": prompt, "temperature": 0, "max_tokens": 8}
        whole = create(**ask).choices[0].text
        streamed = "".join(chunk.choices[0].text for chunk in create(**ask, stream=True))
        (expected,) = generate(SMOLLM2, prompt, 8)
        assert whole == streamed == tokenizer_of(SMOLLM2).decode(expected, skip_special_tokens=True)
        assert httpx.get(f"{url}/page.js").is_success
