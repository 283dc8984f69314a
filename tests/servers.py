"""Runs servers as users do: in processes of their own, on a Ray that stays on loopback."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml
from huggingface_hub.constants import HF_HOME

from rayllm.deployments.cluster.local import LOOPBACK
from rayllm.deployments.cluster.proxy import SIDE_PORTS

ROOT = Path(__file__).parents[1]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
# Above the ports of Ray's workers, and below those that the system may hand to Ray meanwhile.
UNUSED_PORTS = iter(random.SystemRandom().sample(range(21000, 30000), 1000))


def command(name):
    """The console script of that name, also where none is installed."""
    module, function = {"serve": ("ray.serve.scripts", "cli"), "rayllm": ("rayllm.cli", "main")}[name]
    return [sys.executable, "-c", f"from {module} import {function}; {function}()"]


def python_path(*folders):
    """For a server's processes: see `startup/sitecustomize.py`."""
    return os.pathsep.join(map(str, [ROOT / "tests/startup", *folders]))


def free_port():
    """Never the same twice, since a port stays free until its server has started."""
    for port in UNUSED_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def wait_until(condition, seconds=180, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return result


def is_healthy(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True


def write_config(folder, name="smollm2.yaml", edit=lambda args: None):
    """One of the project's configs, on a free port."""
    config = yaml.safe_load((ROOT / "configs" / name).read_text())
    port = free_port()
    config["http_options"]["port"] = port
    config["controller_options"]["runtime_env"]["env_vars"] |= {name: str(free_port()) for name in SIDE_PORTS}
    edit(config["applications"][0]["args"])
    (folder / name).write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / name, f"http://127.0.0.1:{port}"


def environment(folder, **more):
    """Keeps a Ray that `serve run` starts on loopback, and apart from any other."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return os.environ | LOOPBACK | {"HOME": str(folder), "HF_HOME": HF_HOME, "PYTHONPATH": python_path(ROOT), **more}


@contextmanager
def running(arguments, url, folder, env, cwd=ROOT):
    """Gives the process once it is healthy. Its output goes to `log` in the folder."""
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=env, cwd=cwd)
    try:
        wait_until(lambda: process.poll() is not None or is_healthy(url), 240, "the server")
        assert process.poll() is None, (folder / "log").read_text()
        yield process
    finally:
        stop(process)


def stop(process):
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        for left in psutil.wait_procs([psutil.Process(process.pid), *children], 20)[1]:
            left.kill()
    process.wait()


def serve_run(config, url, folder, cwd=ROOT, **env):
    arguments = [*command("serve"), "run", "--address=local", config]
    return running(arguments, url, folder, environment(folder, **env), cwd)
