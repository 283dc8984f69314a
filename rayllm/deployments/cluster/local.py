"""A private Ray, which stays on loopback and calls no other host."""

import os
import secrets
import site
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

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
        with loopback_environment(stand_in) as runtime_env:
            import ray

            # The program may have imported Ray before the environment was set.
            ray.init("local", include_dashboard=False, runtime_env=runtime_env, _node_ip_address="127.0.0.1", **options)
        try:
            yield
        finally:
            ray.shutdown()
