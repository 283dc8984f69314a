"""One Ray of two nodes for all these tests. Only the second node has the resource `away`."""

import asyncio
import json
from itertools import pairwise

import httpx
import pytest

from rayllm.deployments.cluster.local import loopback_environment, stay_on_loopback
from tests.checkpoints import make_checkpoint
from tests.servers import free_port, wait_until

stay_on_loopback()


class Site:
    def __init__(self, cluster, url):
        self.cluster, self.url = cluster, url
        self.add_node()

    def add_node(self):
        with loopback_environment(self.cluster.home):
            self.away = self.cluster.add_node(
                num_cpus=2, num_gpus=0, resources={"away": 1, "rank": 1}, object_store_memory=10**8
            )

    def deploy(self, *models, wait=True):
        from rayllm.deployments import IMPORT_PATH
        from rayllm.deployments.cluster import launch

        # The ingress stays on the head, as in the cluster configs.
        args = {"models": list(models), "ingress_resources": {"head": 0.1}}
        application = {"name": "llm", "import_path": IMPORT_PATH, "args": args}
        http = {"host": "127.0.0.1", "port": httpx.URL(self.url).port}
        launch.deploy({"proxy_location": "HeadOnly", "http_options": http, "applications": [application]})
        if wait:
            wait_until(lambda: not launch.not_ready(["llm"]) and httpx.get(f"{self.url}/health").is_success)

    def status(self):
        return httpx.get(f"{self.url}/status", timeout=60).json()["models"][0]

    def actors(self, kind):
        """The living actors whose class has this in its name."""
        import ray

        return [
            a for a in ray._private.state.actors().values() if kind in a["ActorClassName"] and a["State"] == "ALIVE"
        ]

    async def stream(self, session, progress=None, **body):
        """Gives the text, the usage, and the longest pause."""
        body = {"prompt": "Hello", "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}} | body
        text, clock, times = "", asyncio.get_running_loop().time, []
        async with session.stream("POST", f"{self.url}/v1/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line[6:])
                    assert "error" not in event, event
                    text += "".join(choice["text"] for choice in event["choices"])
                    times.append(clock())
                    if progress is not None:
                        progress[body.get("seed")] = len(text)
        return text, event["usage"], max(later - earlier for earlier, later in pairwise(times))


@pytest.fixture(scope="package")
def shared_site(tmp_path_factory):
    import ray
    from ray.cluster_utils import Cluster

    home = str(tmp_path_factory.mktemp("home"))
    with loopback_environment(home) as runtime_env:
        head = {
            "num_cpus": 2,
            "num_gpus": 0,
            "resources": {"head": 1, "rank": 1},
            "include_dashboard": False,
            "object_store_memory": 10**8,
        }
        cluster = Cluster(initialize_head=True, head_node_args=head)
        cluster.home = home
        ray.init(cluster.address, namespace="serve", runtime_env=runtime_env, log_to_driver=False)
    yield Site(cluster, f"http://127.0.0.1:{free_port()}")
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def site(shared_site):
    """After each test, no actor, process or placement group of the application may be left."""
    import psutil
    import ray
    from ray import serve

    from rayllm.deployments.cluster import launch

    yield shared_site
    pids = [actor["Pid"] for kind in ("WorkerActor", "ServeReplica") for actor in shared_site.actors(kind)]
    if "llm" in serve.status().applications:
        launch.delete(["llm"])
    wait_until(
        lambda: not shared_site.actors("WorkerActor") and not shared_site.actors("ServeReplica"),
        60,
        "the actors to go",
    )
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), 60, "the processes to go")
    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    return str(make_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192))


@pytest.fixture
def session():
    return httpx.AsyncClient(timeout=600, limits=httpx.Limits(max_connections=None))
