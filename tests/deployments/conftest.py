"""One Ray of two nodes for all these tests. Only the second node has the resource `away`."""

import asyncio
import json
import os
import signal
from contextlib import contextmanager

import aiohttp
import httpx
import psutil
import pytest

from rayllm.deployments.cluster.local import loopback_environment
from rayllm.deployments.cluster.proxy import private_haproxy
from tests.checkpoints import make_checkpoint
from tests.servers import ROOT, free_port, python_path, wait_until

SCRIPTED = "tests.deployments.scripted:build_app"
# Every process that Serve starts inherits these. A replica that has failed to start would only fail twice more.
SERVE_ENV = {"PYTHONPATH": python_path(ROOT), "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT": "1"}
# No test reads Ray's own metrics or events. A dead node refuses its checks at once, and a busy one has 10 s for each.
RAY_CONFIG = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0, "health_check_period_ms": 300}


class Site:
    def __init__(self, cluster, haproxy_env):
        self.cluster, self.haproxy_env = cluster, haproxy_env
        self.url = f"http://127.0.0.1:{free_port()}"
        # Making a client takes longer than a request. With no keep-alive, each request may reach another ingress.
        self.http = httpx.Client(base_url=self.url, timeout=60, headers={"Connection": "close"})
        self.haproxy = None  # the mode in which Serve runs
        self.add_node()

    def add_node(self):
        with loopback_environment(self.cluster.home):
            resources = {"away": 1, "rank": 1}
            self.away = self.cluster.add_node(num_cpus=2, num_gpus=0, resources=resources, object_store_memory=10**8)

    def start_serve(self, haproxy):
        from ray import serve

        if self.haproxy != haproxy:
            self.stop_serve()
            controller = {"runtime_env": {"env_vars": SERVE_ENV | (self.haproxy_env if haproxy else {})}}
            http = {"host": "127.0.0.1", "port": httpx.URL(self.url).port}
            serve.start(proxy_location="HeadOnly", http_options=http, controller_options=controller)
        self.haproxy = haproxy

    def stop_serve(self):
        from ray import serve

        if self.haproxy is not None:
            serve.shutdown()
        self.haproxy = None

    def deploy(self, model, haproxy=True, wait=True, application=(), **args):
        """By default with a scripted engine. The ingresses stay on the head, as in the cluster configs."""
        from rayllm.deployments.cluster import launch

        self.start_serve(haproxy)
        args = {"models": [model], "ingress_resources": {"head": 0.1}, "ingress": {"max_replicas": 1}} | args
        http = {"host": "127.0.0.1", "port": httpx.URL(self.url).port}
        application = {"name": "llm", "import_path": SCRIPTED, "args": args, **dict(application)}
        launch.deploy({"proxy_location": "HeadOnly", "http_options": http, "applications": [application]})
        if wait:
            wait_until(lambda: not launch.not_ready(["llm"]) and self.health() == "ok")

    @contextmanager
    def cleaning_up(self):
        """Afterwards no actor, process or placement group of the application may be left."""
        import ray
        from ray import serve

        from rayllm.deployments.cluster import launch

        yield self
        kinds = "WorkerActor", "ScriptedActor", "ServeReplica", "Monitor"
        pids = self.pids(*kinds)
        if self.haproxy is not None and "llm" in serve.status().applications:
            launch.delete(["llm"])
        wait_until(lambda: not self.pids(*kinds) and not any(map(psutil.pid_exists, pids)), 60, "the actors to go")
        groups = ray.util.placement_group_table
        wait_until(lambda: {group["state"] for group in groups().values()} <= {"REMOVED"}, 60, "the groups to go")

    def health(self):
        response = self.http.get("/health")
        return response.json()["status"] if "json" in response.headers.get("content-type", "") else None

    def status(self, **options):
        return self.http.get("/status", **options).json()["models"][0]

    def counter(self, name, **options):
        (line,) = [one for one in self.http.get("/metrics", **options).text.splitlines() if f":{name}{{" in one]
        return float(line.split()[-1])

    def actors(self, *kinds):
        """The living actors whose class has one of these in its name."""
        import ray

        living = [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]
        return [actor for actor in living if any(kind in actor["ActorClassName"] for kind in kinds)]

    def pids(self, *kinds):
        return sorted(actor["Pid"] for actor in self.actors(*kinds))

    def kill(self, kind):
        os.kill(pid := self.pids(kind)[0], signal.SIGKILL)
        return pid

    async def stream(self, tokens=None, headers=None, **body):
        """Gives the token ids, which also go to `tokens` as they come, and the usage."""
        body = {"prompt": [1], "seed": 0, "ignore_eos": True, "return_token_ids": True} | body
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        tokens = [] if tokens is None else tokens
        route = "chat/completions" if "messages" in body else "completions"
        async with aiohttp.request("POST", f"{self.url}/v1/{route}", json=body, headers=headers) as response:
            assert response.ok, f"{response.status} {response.headers.get('Retry-After')} {await response.text()}"
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    assert "error" not in event, event
                    tokens += [token for choice in event["choices"] for token in choice["token_ids"]]
        return tokens, event["usage"]

    @staticmethod
    def until(condition, seconds=180):
        return asyncio.to_thread(wait_until, condition, seconds)


@pytest.fixture(scope="package")
def shared_site(tmp_path_factory):
    import ray
    from ray.cluster_utils import Cluster

    home = str(tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch, private_haproxy() as haproxy_env:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # for the scripted engine
        with loopback_environment(home) as runtime_env:
            resources = {"head": 1, "rank": 1}
            head = {"num_cpus": 2, "num_gpus": 0, "resources": resources, "object_store_memory": 10**8}
            head |= {"include_dashboard": False, "include_log_monitor": False, "_system_config": RAY_CONFIG}
            cluster = Cluster(initialize_head=True, head_node_args=head)
            cluster.home = home
            ray.init(cluster.address, namespace="serve", runtime_env=runtime_env, log_to_driver=False)
        assert cluster.address.startswith("127.0.0.1:"), "Ray was imported before `stay_on_loopback`"
        yield (site := Site(cluster, haproxy_env))
        site.stop_serve()
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def site(shared_site):
    with shared_site.cleaning_up():
        yield shared_site


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    return str(make_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192))
