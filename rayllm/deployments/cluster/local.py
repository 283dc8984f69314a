"""A private Ray, which stays on loopback and calls no other host."""

import os
import secrets
import site
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from rayllm.deployments.cluster import reaper

LOOPBACK = {
    # Despite its name, this makes Ray take 127.0.0.1 on Linux too, and not look for a public route.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, Ray may still report that they are off.
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def is_ray_running() -> bool:
    """Whether the program has joined a cluster, has been pointed to one, or `ray start` runs here."""
    if "RAY_ADDRESS" in os.environ or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return True
    try:
        address = Path(os.environ.get("RAY_TMPDIR", gettempdir()), "ray", "ray_current_cluster").read_text()
        host, _, port = address.strip().rpartition(":")
        socket.create_connection((host, int(port)), timeout=1).close()  # the file outlives a crash
    except (OSError, ValueError):
        return False
    return True


def stay_on_loopback() -> None:
    """Call this before Ray is imported."""
    os.environ.update(LOOPBACK, PYTHONUSERBASE=site.getuserbase())
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray would write one to a file


@contextmanager
def loopback_environment(stand_in: str) -> Iterator[dict[str, Any]]:
    """Start Ray inside this, with the runtime environment it gives.

    Ray asks the cloud metadata addresses where it is, unless it finds a cluster config in the home
    folder. So its daemons get the stand-in as their home, and actors get the real one back.
    """
    home = str(Path.home())
    stay_on_loopback()
    Path(stand_in, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = stand_in
    try:
        yield {"env_vars": {"HOME": home}}
    finally:
        os.environ["HOME"] = home


@contextmanager
def private_ray(**options: Any) -> Iterator[None]:
    with TemporaryDirectory(prefix="rayllm-home-") as stand_in:
        with loopback_environment(stand_in) as runtime_env, daemons_in_own_sessions():
            import ray

            # The program may have imported Ray before the environment was set.
            ray.init("local", include_dashboard=False, runtime_env=runtime_env, _node_ip_address="127.0.0.1", **options)
        with reaping_workers():
            try:
                yield
            finally:
                ray.shutdown()


@contextmanager
def daemons_in_own_sessions() -> Iterator[None]:
    """A signal to this program's process group would stop Ray before a drain. `ray.init` has no option for this.

    The daemons still die with the program, since Ray gives them PR_SET_PDEATHSIG.
    """
    from ray._private import services

    popen = services.ConsolePopen
    services.ConsolePopen = partial(popen, start_new_session=True)  # type: ignore[assignment,misc]
    try:
        yield
    finally:
        services.ConsolePopen = popen  # type: ignore[misc]


@contextmanager
def reaping_workers() -> Iterator[None]:
    """Kills what is left of the raylet's session at the end, even after SIGKILL. HAProxy would keep its port."""
    from ray._private import worker

    node: Any = worker._global_node
    (raylet,) = node.all_processes["raylet"]
    arguments = [sys.executable, "-I", "-S", reaper.__file__, str(raylet.process.pid)]
    process = subprocess.Popen(arguments, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield
    finally:
        process.communicate(b"\n")  # closing is not enough if a fork of the program holds the pipe too
