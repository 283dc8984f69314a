"""Two ingresses, on two nodes, before two replicas, in HAProxy mode."""

import asyncio
import json
import random
import socket
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

from rayllm.deployments.cluster.monitor import monitor_name
from tests.deployments.scripted import reply_of, write_model
from tests.deployments.scripted_worker import BLOCK
from tests.servers import wait_until

pytestmark = pytest.mark.slow
TWO = {"min_replicas": 2, "max_replicas": 2}
ENDLESS = 90_000


@pytest.fixture(scope="module")
def deployed(shared_site, tmp_path_factory):
    limits = {"max_ongoing_requests": 12, "max_queued_requests": 8, "step_timeout_s": 4}
    with shared_site.cleaning_up():
        model = write_model(tmp_path_factory.mktemp("model")) | limits | {"autoscaling": TWO}
        shared_site.deploy(model, ingress=TWO, ingress_resources={"rank": 1})  # each node has one of `rank`
        assert len({actor["Address"]["NodeID"] for actor in shared_site.actors("Ingress")}) == 2
        yield shared_site


@pytest.fixture
def site(deployed):
    from ray import serve

    def is_whole():
        running = [one.replica_states for one in serve.status().applications["llm"].deployments.values()]
        return (
            running == [{"RUNNING": 2}] * 2 and len((now := deployed.status())["engines"]) == 2 and not now["running"]
        )

    wait_until(lambda: is_whole() and room_of_ingresses() == [16, 16])
    return deployed


def room_of_ingresses():
    """How many more requests each may admit. After a change of load, the shares take some seconds to even out."""
    import ray

    ask = ray.get_actor(monitor_name("llm")).__ray_call__.remote
    loads = ray.get(ask(lambda monitor: monitor.reports.ingresses("Model-m")))
    return [load.allowance - load.open_calls for load in loads]


def log_of(site, deployment):
    return [log.read_text() for log in Path(site.cluster.head_node.get_logs_dir_path()).glob(f"serve/*{deployment}*")]


def test_the_ingresses_agree_on_where_a_prefix_goes_and_on_the_counts(site):
    rng, before = random.Random(0), site.counter("prompt_tokens_total")
    prefixes = [rng.choices(range(1000), k=200) for _ in range(10)]

    async def main():
        rounds = [[site.stream(prompt=[*one, turn], max_tokens=1) for one in prefixes] for turn in range(4)]
        return [[(await ask)[1]["prompt_tokens_details"]["cached_tokens"] for ask in asks] for asks in rounds]

    assert asyncio.run(main()) == [[0] * 10] + [[BLOCK] * 10] * 3  # as many hits as one ingress could get
    assert sum("201 prompt tokens" in log for log in log_of(site, "Ingress")) == 2
    seen = []
    wait_until(lambda: seen.append(site.counter("prompt_tokens_total")) or seen[-4:] == [before + 40 * 201] * 4)
    assert seen == sorted(seen)


def test_every_token_is_a_chunk_and_haproxy_shows_nothing_without_the_token(site):
    body = {"prompt": [1], "max_tokens": 20, "stream": True}
    response = httpx.post(f"{site.url}/v1/completions", json=body, headers={"X-Request-ID": b"caf\xe9"})
    assert response.text.count('"token_ids"') > 10 and response.headers["x-request-id"] == r"caf\xe9"
    metrics_port = int(site.haproxy_env["RAY_SERVE_HAPROXY_METRICS_PORT"])
    assert {httpx.get(f"http://127.0.0.1:{metrics_port}{path}").status_code for path in ("/metrics", "/stats")} == {401}
    haproxies = psutil.Process(site.pids("HAProxy")[0]).children()
    listening = {one.laddr for child in haproxies for one in child.net_connections() if one.status == "LISTEN"}
    assert listening == {("127.0.0.1", httpx.URL(site.url).port)}


def test_a_hang_up_before_any_reply_frees_the_work(site):
    body = json.dumps({"prompt": [1], "max_tokens": ENDLESS})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with ExitStack() as connections:
        for _ in range(4):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(site.url).port)))
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: site.status()["running"] == 4)
    wait_until(lambda: not site.status()["running"], 30)


def test_the_queue_limit_is_for_both_together(site):
    async def main():
        streams = [asyncio.create_task(site.stream(max_tokens=ENDLESS)) for _ in range(100)]

        def is_settled():
            now = site.status()
            return now["running"] == 24 and now["waiting"] == sum(not stream.done() for stream in streams) - 24

        await site.until(is_settled)
        refusals = Counter(str(one.exception())[:5] for one in streams if one.done())
        for stream in streams:
            stream.cancel()
        return refusals

    ((refusal, count),) = asyncio.run(main()).items()
    assert refusal == "429 1" and 100 - 32 <= count <= 100 - 28  # the 1 is Retry-After


def test_the_loss_of_an_ingress_loses_only_its_streams_and_frees_them(site):
    async def main():
        tokens = [[] for _ in range(12)]
        streams = [asyncio.create_task(site.stream(one, max_tokens=ENDLESS)) for one in tokens]
        await site.until(lambda: all(tokens) and site.status()["running"] == 12 and room_of_ingresses() == [10, 10])
        counted = await asyncio.to_thread(site.counter, "generation_tokens_total")
        site.kill("Ingress")
        await asyncio.wait(streams, return_when=asyncio.FIRST_COMPLETED)
        later = await asyncio.gather(*(site.stream(seed=seed, max_tokens=3) for seed in range(8)))
        assert [reply for reply, _ in later] == [reply_of(0, seed, 1, 3) for seed in range(8)]
        await site.until(lambda: site.status()["running"] == sum(not one.done() for one in streams), 30)
        assert 4 <= sum(not one.done() for one in streams) <= 8
        assert await asyncio.to_thread(site.counter, "generation_tokens_total") >= counted

    asyncio.run(main())


def test_the_loss_of_a_replica_and_then_a_hang_of_the_other_lose_nothing(deployed):
    site, tokens = deployed, [[] for _ in range(8)]

    async def main():
        streams = asyncio.gather(*(site.stream(one, seed=seed, max_tokens=300) for seed, one in enumerate(tokens)))
        await site.until(lambda: all(tokens))
        workers = [psutil.Process(pid) for pid in site.pids("ScriptedActor")]
        site.kill("Model")
        before = max(map(len, tokens))
        await site.until(lambda: min(map(len, tokens)) > before + 10 and sum(one.is_running() for one in workers) == 1)
        next(one for one in workers if one.is_running()).suspend()
        await streams

    asyncio.run(main())
    assert tokens == [reply_of(0, seed, 1, 300) for seed in range(8)]
    assert any("step_timeout_s" in log and "does not answer" in log for log in log_of(site, "Model"))

    replicas = set(site.pids("Model"))
    site.kill("ScriptedActor")  # while it is idle
    wait_until(lambda: replicas - set(site.pids("Model")), what="its replica to exit")
