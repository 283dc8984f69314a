"""`rayllm serve`."""

import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import pytest
import yaml

from rayllm.cli.server import example_request
from rayllm.deployments import IMPORT_PATH
from rayllm.deployments.settings import ModelSettings
from tests.checkpoints import make_checkpoint
from tests.servers import GPT2, ROOT, command, free_port, python_path, stop, wait_until

SERVE = [*command("rayllm"), "serve"]
KEY = "a-secret-key"


@pytest.fixture
def env():
    """With no Ray to join, whatever else runs on this machine."""
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with TemporaryDirectory() as folder:  # pytest's own folders are too long for Ray's sockets
        yield inherited | {"RAY_TMPDIR": folder, "KEYS": KEY, "PYTHONPATH": python_path(ROOT)}


@contextmanager
def served(arguments, env, log):
    """Gives the process and its children once it has announced itself. Afterwards all must end by themselves."""
    process = subprocess.Popen(
        [*SERVE, *arguments],
        stdout=log.open("w"),
        stderr=subprocess.STDOUT,
        env=env,
        process_group=0,
        preexec_fn=partial(signal.signal, signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
    )
    children = []
    try:
        wait_until(lambda: "Try: curl" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        children = psutil.Process(process.pid).children(recursive=True)
        yield process, children
        assert process.wait(60) == 0 and not psutil.wait_procs(children, 30)[1]
    finally:
        stop(process)
        for child in filter(is_alive, children):  # once the command has gone, `stop` cannot find them
            child.kill()
    logs = [log, *(path for path in Path(env["RAY_TMPDIR"]).glob("ray/session_latest/logs/**/*") if path.is_file())]
    assert len(logs) > 10 and not [path for path in logs if KEY.encode() in path.read_bytes()]


def stream_through(number, process, url, **options):
    """Signals the process group twice: `timeout` repeats a SIGTERM, and a shell repeats a hang-up."""
    body = {"prompt": [1], "max_tokens": 9999, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    headers = {"x-api-key": KEY, "X-Request-ID": b"caf\xe9"}  # Latin-1, which Serve would take for UTF-8
    with httpx.stream("POST", f"{url}/v1/completions", json=body, headers=headers, timeout=60, **options) as response:
        (worker,) = [
            one for one in psutil.Process(process.pid).children(True) if one.name().startswith("ray::WorkerAct")
        ]
        worker.suspend()  # so that the stream is still open once the server has stopped listening
        for _ in range(2):
            os.killpg(process.pid, number)
            time.sleep(2)
        worker.resume()
        assert b'"completion_tokens":299' in response.read()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.mark.slow
def test_it_serves_behind_haproxy_on_loopback_logs_no_key_and_drains_on_sigterm(tmp_path, env, model):
    args = {"api_keys": [KEY], "models": [{"model": str(model), "engine": {"max_model_len": 300, "device": "cpu"}}]}
    config = {"applications": [{"import_path": IMPORT_PATH, "args": args}]}
    config["tracing_config"] = {"enabled": True, "sampling_ratio": 1}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    port, log = free_port(), tmp_path / "log"
    with served([tmp_path / "config.yaml", f"--port={port}"], env, log) as (process, children):
        assert f"Try: curl http://127.0.0.1:{port}/v1/chat/completions" in log.read_text()
        connections, names = [], set()
        for child in children:
            with suppress(psutil.Error):
                connections += child.net_connections()
                names.add(child.name())
        assert "haproxy" in names
        assert {one.raddr.ip for one in connections if one.raddr} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        stream_through(signal.SIGTERM, process, f"http://127.0.0.1:{port}")
    socket.create_server(("127.0.0.1", port)).close()  # raises if the port is still held
    spans = Path(env["RAY_TMPDIR"]).glob("ray/session_latest/logs/serve/spans/*Ingress*")
    assert any('"llm_request"' in path.read_text() for path in spans)


@pytest.mark.slow
def test_it_serves_over_tls_behind_the_python_proxy_and_drains_on_a_hang_up(tmp_path, env, model):
    port, log, key, certificate = free_port(), tmp_path / "log", tmp_path / "key.pem", tmp_path / "cert.pem"
    openssl = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*openssl.split(), "-keyout", key, "-out", certificate], check=True)
    flags = [f"--port={port}", f"--ssl-keyfile={key}", f"--ssl-certfile={certificate}", "--api-keys-env=KEYS"]
    flags += ["--max-model-len=300", "--skip-tokenizer-init", "--device=cpu"]
    with served([model, *flags], env, log) as (process, _):
        assert f"Serving at https://127.0.0.1:{port}/v1" in log.read_text()
        verify = ssl.create_default_context(cafile=certificate)
        stream_through(signal.SIGHUP, process, f"https://127.0.0.1:{port}", verify=verify)


# Like HAProxy, this `sleep` is started by a worker, and Ray does not end it once the raylet is dead.
WITH_AN_ORPHAN = """
import subprocess, sys
from rayllm.deployments.cluster.local import private_ray

with private_ray(num_cpus=1, log_to_driver=False):
    import ray

    orphan = ray.remote(lambda: subprocess.getoutput("sleep 600 >/dev/null 2>&1 & echo $!"))
    print(ray.get(orphan.remote()), flush=True)
    sys.stdin.read()
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_sigkill_leaves_nothing_of_a_private_ray(env):
    arguments = [sys.executable, "-c", WITH_AN_ORPHAN]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, process_group=0
    ) as process:
        orphan = psutil.Process(int(process.stdout.readline()))
        children = [orphan, *psutil.Process(process.pid).children(recursive=True)]
        assert {"raylet", "sleep"} <= {child.name() for child in filter(is_alive, children)}
        os.killpg(process.pid, signal.SIGKILL)
    try:
        wait_until(lambda: not any(map(is_alive, children)), 30, "Ray's processes to end")
    finally:
        for child in filter(is_alive, children):
            child.kill()


def test_the_example_for_a_model_with_no_chat_template_is_a_completion():
    assert example_request(ModelSettings(model=GPT2))[0] == "completions"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--block-size=0"], "--block-size"),
        (["--host=0.0.0.0"], "with no API key"),
        pytest.param(["--tensor-parallel-size=4096"], "cannot be placed. It needs", marks=pytest.mark.slow),
    ],
)
def test_it_exits_with_the_cause(model, env, flags, message):
    arguments = [*SERVE, model, f"--port={free_port()}", *flags]
    run = subprocess.run(arguments, capture_output=True, text=True, env=env, timeout=300)
    assert run.returncode == 1 and message in run.stderr.splitlines()[-1], run.stderr


def test_a_port_that_is_taken(env):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = subprocess.run(
            [*SERVE, "model", f"--port={taken.getsockname()[1]}"], capture_output=True, text=True, env=env
        )
    assert run.returncode == 1 and "Choose another --port" in run.stderr
