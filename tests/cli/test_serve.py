"""`rayllm serve`."""

import os
import signal
import socket
import ssl
import subprocess
from tempfile import TemporaryDirectory

import httpx
import psutil
import pytest

from tests.checkpoints import make_checkpoint
from tests.servers import command, free_port, stop, wait_until

SERVE = [*command("rayllm"), "serve"]


@pytest.fixture
def env():
    """With no Ray to join, whatever else runs on this machine."""
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with TemporaryDirectory() as folder:  # pytest's own folders are too long for Ray's sockets
        yield inherited | {"RAY_TMPDIR": folder, "KEYS": "a-secret-key"}


@pytest.mark.slow
def test_it_serves_over_tls_on_loopback_and_drains_on_sigterm(tmp_path, env):
    port = free_port()
    key = tmp_path / "key.pem"
    certificate = tmp_path / "cert.pem"
    log = tmp_path / "log"
    openssl = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*openssl.split(), "-keyout", key, "-out", certificate], check=True)
    flags = [
        f"--port={port}",
        f"--ssl-keyfile={key}",
        f"--ssl-certfile={certificate}",
        "--api-keys-env=KEYS",
        "--name=tiny",
    ]
    flags += ["--max-model-len=4000", "--no-enable-prefix-caching", "--device=cpu"]
    model = make_checkpoint(tmp_path / "model", max_position_embeddings=8192)
    process = subprocess.Popen([*SERVE, model, *flags], stderr=log.open("w"), env=env)
    try:
        wait_until(lambda: "Try: curl" in log.read_text() or process.poll() is not None)
        assert f"Serving at https://127.0.0.1:{port}/v1" in log.read_text()
        children = psutil.Process(process.pid).children(recursive=True)
        peers = {
            one.raddr.ip for child in children if child.is_running() for one in child.net_connections() if one.raddr
        }
        assert peers <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        body = {
            "model": "tiny",
            "prompt": "a",
            "max_tokens": 9999,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        options = {
            "headers": {"x-api-key": env["KEYS"]},
            "verify": ssl.create_default_context(cafile=certificate),
            "timeout": 60,
        }
        with httpx.stream("POST", f"https://127.0.0.1:{port}/v1/completions", json=body, **options) as response:
            process.send_signal(signal.SIGTERM)
            assert b'"completion_tokens":3999' in response.read()
        assert process.wait(60) == 0 and not psutil.wait_procs(children, 30)[1]
    finally:
        stop(process)
    assert env["KEYS"] not in log.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--block-size=0"], "engine.block_size"),
        pytest.param(["--num-gpu-blocks-override=1"], "Lower max_model_len to 16", marks=pytest.mark.slow),
        pytest.param(["--tensor-parallel-size=4096"], "cannot be placed. It needs", marks=pytest.mark.slow),
    ],
)
def test_it_exits_with_the_cause(tmp_path, env, flags, message):
    arguments = [*SERVE, make_checkpoint(tmp_path), f"--port={free_port()}", *flags]
    run = subprocess.run(arguments, capture_output=True, text=True, env=env, timeout=300)
    assert run.returncode == 1 and message in run.stderr.splitlines()[-1], run.stderr


def test_a_port_that_is_taken(env):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = subprocess.run(
            [*SERVE, "model", f"--port={taken.getsockname()[1]}"], capture_output=True, text=True, env=env
        )
    assert run.returncode == 1 and "Choose another --port" in run.stderr
