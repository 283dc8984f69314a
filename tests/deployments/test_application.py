import asyncio
import itertools
import shutil
from collections import Counter
from pathlib import Path

import httpx
import psutil
import pytest

from rayllm import SetupError
from tests.references import make_adapter
from tests.servers import wait_until

pytestmark = pytest.mark.slow
BRISK = {"upscale_delay_s": 1, "downscale_delay_s": 6, "look_back_period_s": 2, "metrics_interval_s": 0.5}


async def keep_asking(site, session, going):
    while going():
        await site.stream(session, max_tokens=150)


@pytest.mark.parametrize(
    ("scaling", "counts"),
    [
        ({"min_replicas": 0, "target_ongoing_requests": 3}, [0, 1, 2, 1, 0]),
        ({"min_replicas": 1, "target_waiting": 1}, [1, 2, 1]),
    ],
    ids=["by requests", "by the engine's queue"],
)
def test_replicas_follow_the_load(site, tiny, session, scaling, counts):
    site.deploy(
        {
            "model": tiny,
            "engine": {"max_num_seqs": 2},
            "max_ongoing_requests": 50,
            "autoscaling": BRISK | scaling | {"max_replicas": 2},
        }
    )
    seen = []

    async def watch():
        while True:
            for path in "/health", "/v1/models", "/metrics":
                (await session.get(site.url + path)).raise_for_status()
            seen.append((await session.get(f"{site.url}/status")).json()["models"][0]["replicas"].get("RUNNING", 0))
            await asyncio.sleep(0.3)

    async def load(clients, replicas):
        await asyncio.gather(*(keep_asking(site, session, lambda: seen[-1] != replicas) for _ in range(clients)))

    async def main():
        async with asyncio.timeout(400), asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(watch())
            await asyncio.sleep(8)
            assert set(seen) == {counts[0]} and len(site.actors("WorkerActor")) == counts[0]
            for clients, replicas in (1, 1), (8, 2), (1, 1):
                await load(clients, replicas)
            while seen[-1] != counts[-1]:
                await asyncio.sleep(0.3)
            watcher.cancel()

    asyncio.run(main())
    assert [count for count, _ in itertools.groupby(seen)] == counts


def test_overload_gets_429_and_leaks_no_memory(site, tiny, session):
    site.deploy({"model": tiny, "max_ongoing_requests": 4, "max_queued_requests": 8})
    processes = [
        psutil.Process(a["Pid"]) for kind in ("WorkerActor", "ServeReplica", "Proxy") for a in site.actors(kind)
    ]

    async def ask(stream):
        body = {"prompt": "Hello", "max_tokens": 200, "ignore_eos": True, "stream": stream}
        response = await session.post(f"{site.url}/v1/completions", json=body)
        assert response.headers["Retry-After"] if response.status_code == 429 else '"length"' in response.text
        return response.status_code

    async def waves():
        for _ in range(5):
            statuses = Counter(await asyncio.gather(*(ask(number % 2 == 0) for number in range(120))))
            assert statuses.keys() == {200, 429}, statuses
            yield sum(process.memory_info().rss for process in processes)

    async def main():
        return [memory async for memory in waves()]

    memory = asyncio.run(main())
    print(f"Memory grew by {memory[-1] / memory[0] - 1:.1%}.")
    assert memory[-1] < 1.1 * memory[0]


def test_changing_the_adapters_drops_no_stream(site, tiny, session, tmp_path):
    make_adapter(tmp_path, tiny)
    site.deploy({"model": tiny, "step_timeout_s": 600, "adapters": {"old": str(tmp_path)}})
    (rank,) = (psutil.Process(actor["Pid"]) for actor in site.actors("WorkerActor"))

    async def main():
        progress, options = {}, {"seed": 0, "max_tokens": 1000}
        stream = asyncio.create_task(site.stream(session, progress, model="old", **options))
        await asyncio.to_thread(wait_until, lambda: progress)
        rank.suspend()  # so that the stream outlasts the new replica's start
        await asyncio.to_thread(site.deploy, {"model": tiny, "adapters": {"new": str(tmp_path)}}, wait=False)
        await asyncio.to_thread(wait_until, lambda: "STOPPING" in str(serve_status()) or stream.done())
        assert not stream.done()
        rank.resume()
        await asyncio.to_thread(wait_until, lambda: '"new"' in httpx.get(f"{site.url}/v1/models", timeout=180).text)
        return await stream, await site.stream(session, model="new", **options | {"max_tokens": 50})

    (old, usage, _), (new, *_) = asyncio.run(main())
    assert usage["completion_tokens"] == 1000 and old.startswith(new[:-2])


def serve_status():
    from ray import serve

    return serve.status()


def test_exactly_the_resources_for_one_replica_and_then_too_few(site, tiny):
    site.deploy({"model": tiny, "resources": {"custom": {"away": 1}}})
    assert httpx.post(f"{site.url}/v1/completions", json={"prompt": "a"}, timeout=60).is_success
    site.deploy(
        {"model": tiny, "resources": {"custom": {"away": 2}}, "queue_timeout_s": 2, "drain_timeout_s": 1},
        wait=False,
    )
    problem = wait_until(lambda: "2 away" in (text := site.status()["problem"] or "") and "1 away" in text and text)
    assert "It needs a node with 0.2 CPU, 2 away. Free in the cluster:" in problem
    response = httpx.post(f"{site.url}/v1/completions", json={"prompt": "a"}, timeout=60)
    assert response.status_code == httpx.get(f"{site.url}/health").status_code == 503 and "2 away" in response.text


def test_a_truncated_file_fails_the_application(site, tiny, tmp_path):
    weights = Path(shutil.copytree(tiny, tmp_path / "model"), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SetupError, match=rf"failed\. {weights} is truncated"):
        site.deploy({"model": str(weights.parent)})


def test_a_bad_key_fails_the_application(site, tiny):
    with pytest.raises(
        SetupError, match=r"Unknown key models\[0\].autoscaling.max_replica. Did you mean max_replicas\?$"
    ):
        site.deploy({"model": tiny, "autoscaling": {"max_replica": 3}})
