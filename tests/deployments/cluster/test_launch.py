"""`rayllm serve` on a Ray that runs already."""

import os
import socket
import subprocess

import pytest

from rayllm.deployments.cluster import launch
from tests.servers import command


@pytest.mark.slow
def test_a_port_that_is_taken(site):
    site.stop_serve()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [*command("rayllm"), "serve", "model", f"--port={taken.getsockname()[1]}"]
        env = os.environ | {"RAY_ADDRESS": site.cluster.address}
        run = subprocess.run(arguments, capture_output=True, text=True, env=env, timeout=120)
    assert run.returncode == 1 and "Choose another --port" in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("proxies", "waiting"), [(["STARTING"], ["the proxy"]), (["UNHEALTHY", "HEALTHY"], []), ([], [])]
)
def test_a_server_is_not_announced_before_a_proxy_listens(proxies, waiting, monkeypatch):
    from ray.serve.schema import ApplicationStatusOverview, ProxyStatus, ServeStatus

    running = ApplicationStatusOverview(status="RUNNING", message="", last_deployed_time_s=0, deployments={})
    status = ServeStatus(dict(enumerate(map(ProxyStatus, proxies))), {"llm": running})
    monkeypatch.setattr(launch.serve, "status", lambda: status)
    assert launch.not_ready(["llm"]) == waiting
