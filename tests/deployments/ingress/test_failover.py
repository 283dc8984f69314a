"""A stream outlives its replica."""

import asyncio
import os
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from tests.servers import wait_until

pytestmark = pytest.mark.slow


def until(condition, what):
    return asyncio.to_thread(wait_until, condition, 240, what)


def kill(actor):
    os.kill(actor["Pid"], signal.SIGKILL)


def test_streams_survive_a_worker_a_replica_and_a_node(site, tiny, session):
    # Each node has one of `rank`, so the two stages lie on both.
    site.deploy({"model": tiny, "engine": {"pipeline_parallel_size": 2}, "resources": {"custom": {"rank": 1}}})
    assert len({actor["Address"]["NodeID"] for actor in site.actors("WorkerActor")}) == 2

    def kill_node():
        site.cluster.remove_node(site.away, allow_graceful=False)
        site.add_node()

    async def run(disasters):
        progress = {}
        options = {"max_tokens": 400, "stop": ["\x00\x01\x02"], "temperature": 0.9}
        streams = asyncio.gather(
            *(site.stream(session, progress, seed=n, prompt=f"{n} is it", **options) for n in range(32))
        )
        for disaster in disasters:
            before = dict(progress)
            await until(lambda before=before: sum(progress.values()) > sum(before.values()) + 32 * 50, "more text")
            disaster()  # not in a thread: Ray starts nodes only from the main one
        return await streams

    async def main():
        return await run([]), await run(
            [lambda: kill(site.actors("WorkerActor")[0]), lambda: kill(site.actors("Model")[0]), kill_node]
        )

    calm, stormy = asyncio.run(main())
    assert [stream[:2] for stream in stormy] == [stream[:2] for stream in calm]
    assert f'resumed_streams_total{{model_name="{tiny}"}} 96.0' in httpx.get(f"{site.url}/metrics").text
    print(f"The longest pause was {max(stream[2] for stream in stormy):.1f} s.")


def test_with_a_second_replica_the_pause_is_short_and_an_idle_worker_is_replaced(site, tiny, session):
    site.deploy({"model": tiny, "autoscaling": {"min_replicas": 2, "max_replicas": 2}})

    async def main():
        progress = {}
        streams = asyncio.gather(*(site.stream(session, progress, seed=n, max_tokens=600) for n in range(8)))
        await until(lambda: len(progress) == 8, "text")
        kill(site.actors("WorkerActor")[0])
        return await streams, await asyncio.gather(*(site.stream(session, seed=n, max_tokens=600) for n in range(8)))

    stormy, calm = asyncio.run(main())
    assert [stream[:2] for stream in stormy] == [stream[:2] for stream in calm]
    print(f"The longest pause was {max(stream[2] for stream in stormy):.1f} s.")
    wait_until(lambda: site.status()["replicas"] == {"RUNNING": 2})
    kill(idle := site.actors("WorkerActor")[0])
    wait_until(
        lambda: len({actor["Pid"] for actor in site.actors("WorkerActor")} - {idle["Pid"]}) == 2, what="a new worker"
    )


def test_a_slow_step_is_healthy_and_an_endless_one_is_not(site, tiny, session):
    site.deploy({"model": tiny, "step_timeout_s": 15, "engine": {"tensor_parallel_size": 2}})
    ranks = sorted(actor["Pid"] for actor in site.actors("WorkerActor"))

    async def stream_past_a_halt(seconds):
        progress, halted = {}, psutil.Process(ranks[-1])
        stream = asyncio.create_task(site.stream(session, progress, seed=0, max_tokens=500))
        await until(lambda: progress, "text")
        halted.suspend()
        await asyncio.wait([stream], timeout=seconds)
        if halted.is_running():
            halted.resume()
        return (await stream)[0], sorted(actor["Pid"] for actor in site.actors("WorkerActor"))

    async def main():
        return await stream_past_a_halt(10), await stream_past_a_halt(200)

    (slow, kept), (resumed, replaced) = asyncio.run(main())
    assert kept == ranks and not set(replaced) & set(ranks) and resumed == slow
    logs = Path(site.cluster.head_node.get_logs_dir_path()).glob("serve/replica_llm_Model*")
    assert any("step_timeout_s" in (text := log.read_text()) and "does not answer" in text for log in logs)


def test_a_request_that_outlives_three_replicas_fails_at_the_fourth(site, tiny, session):
    site.deploy({"model": tiny})

    async def main():
        progress = {0: 0}
        stream = asyncio.create_task(site.stream(session, progress, seed=0, max_tokens=8000))
        for _ in range(4):
            await until(lambda before=progress[0]: progress[0] > before + 100, "more text")
            kill(site.actors("WorkerActor")[0])
            await asyncio.sleep(1)
        await stream

    with pytest.raises(AssertionError, match="4 replicas of .* died while running this request"):  # noqa: RUF043
        asyncio.run(main())
