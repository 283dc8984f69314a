"""Installed outside the checkout, rayllm is whole."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import httpx
import openai
import pytest
import yaml

from tests.references import generate, tokenizer_of
from tests.servers import ROOT, SMOLLM2, python_path, serve_run, write_config

pytestmark = pytest.mark.slow
PIP = [sys.executable, "-m", "pip"]


@pytest.mark.built
def test_a_wheel_has_the_kernels(tmp_path):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with ZipFile(wheel) as archive:
        names = archive.namelist()
    assert ("-py3-none-linux_" in wheel.name) == ("rayllm/libkernels.so" in names) == bool(shutil.which("nvcc"))
    assert "rayllm/api/page/index.html" in names


def test_from_git_without_nvcc_it_serves_the_text_of_transformers(tmp_path):
    (tmp_path / "bin").mkdir()
    for tool in "git", "git-upload-pack", "sh":
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    site, env = tmp_path / "site", os.environ | {"PATH": str(tmp_path / "bin")}
    install = [*PIP, "install", "-v", "--no-deps", "--target", site, f"git+{ROOT.as_uri()}"]
    assert b"this install is CPU-only" in subprocess.check_output(install, env=env, stderr=subprocess.STDOUT)
    assert not (site / "rayllm/libkernels.so").exists() and (site / "rayllm/api/page/index.html").exists()
    env = {"PYTHONPATH": python_path(site)}
    where = [sys.executable, "-c", "import rayllm; print(rayllm.__file__, end='')"]
    assert Path(subprocess.check_output(where, cwd=tmp_path, env=os.environ | env, text=True)).is_relative_to(site)

    prompt = tokenizer_of(SMOLLM2).encode("The capital of France is")
    path, url = write_config(tmp_path, edit=lambda args: args["models"][0].update(engine={"dtype": "float32"}))
    config = yaml.safe_load(path.read_text())
    # Ray's Python proxy over gRPC, which the manual of 0.1.0 advised.
    grpc = {"RAY_SERVE_PROXY_USE_GRPC": "1", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
    config["controller_options"]["runtime_env"]["env_vars"] = grpc
    path.write_text(yaml.safe_dump(config))
    with serve_run(path, url, tmp_path, cwd=tmp_path, **env):
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").completions.create
        ask = {"model": "smollm2", "prompt": prompt, "temperature": 0, "max_tokens": 8}
        whole = create(**ask).choices[0].text
        streamed = "".join(chunk.choices[0].text for chunk in create(**ask, stream=True))
        (expected,) = generate(SMOLLM2, prompt, 8)
        assert whole == streamed == tokenizer_of(SMOLLM2).decode(expected, skip_special_tokens=True)
        assert httpx.get(f"{url}/page.js").is_success
