"""`python -m rayllm.deployments.local CONFIG`: `serve run` on a private Ray that stays on loopback."""

import os
import secrets
import signal
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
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


@contextmanager
def loopback_environment() -> Iterator[dict[str, Any]]:
    """Enter this before Ray is imported, and start Ray inside it, with the runtime environment it gives.

    Ray asks the cloud metadata addresses where it is, unless it finds a cluster config in the home
    folder. So its daemons get a home of their own, and the runtime environment gives actors the real one.
    """
    home = str(Path.home())
    os.environ.update(LOOPBACK, PYTHONUSERBASE=site.getuserbase())
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray would write one to a file
    with TemporaryDirectory(prefix="rayllm-home-") as stand_in:
        Path(stand_in, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = stand_in
        try:
            yield {"env_vars": {"HOME": home}}
        finally:
            os.environ["HOME"] = home


def main(config: str) -> None:
    with loopback_environment() as runtime_env:
        import ray
        from ray.serve.scripts import run

        from rayllm.deployments.status import wait_for_failure

        ray.init("local", include_dashboard=False, namespace="serve", runtime_env=runtime_env)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own handler prints a stack
        try:
            run.main([config, "--non-blocking"], standalone_mode=False)
            sys.exit(wait_for_failure())
        except KeyboardInterrupt:
            pass
        finally:
            ray.shutdown()


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit("Usage: python -m rayllm.deployments.local CONFIG, where CONFIG is a Ray Serve YAML file")
    main(sys.argv[1])
