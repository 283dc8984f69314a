"""Behind Ray's Python proxy: autoscaling, the loss of the proxy, and `build_llm`."""

import asyncio
import itertools

import pytest

from rayllm import OverloadedError, RequestError, SetupError, UnknownModelError
from tests.deployments import scripted
from tests.deployments.scripted import reply_of, write_model
from tests.servers import wait_until

pytestmark = pytest.mark.slow
BRISK = {"upscale_delay_s": 0.5, "downscale_delay_s": 3, "look_back_period_s": 1, "metrics_interval_s": 0.5}


def test_replicas_and_ingresses_follow_the_load_and_a_dead_proxy_frees_its_work(site, tmp_path):
    model = write_model(tmp_path) | {"max_ongoing_requests": 50}
    model["engine"]["max_num_seqs"] = 2
    model["autoscaling"] = BRISK | {"min_replicas": 0, "max_replicas": 2, "target_waiting": 1}
    site.deploy(model, haproxy=False, ingress=BRISK | {"max_replicas": 2, "target_ongoing_requests": 4})
    seen = []

    def has_replicas(count):
        for path in "/health", "/v1/models", "/metrics":
            site.http.get(path).raise_for_status()
        seen.append(site.status()["replicas"].get("RUNNING", 0))
        return seen[-1] == count

    async def main():
        await site.until(lambda: has_replicas(0) and len(seen) > 10)
        assert not site.pids("Model")  # polling woke nothing
        streams = [asyncio.create_task(site.stream(max_tokens=90_000)) for _ in range(2)]
        await site.until(lambda: has_replicas(1))
        streams += [asyncio.create_task(site.stream(max_tokens=90_000)) for _ in range(6)]
        await site.until(lambda: has_replicas(2) and len(site.pids("Ingress")) == 2)
        assert not any(stream.done() for stream in streams)
        site.kill("ProxyActor")
        await asyncio.gather(*streams, return_exceptions=True)

    asyncio.run(main())
    wait_until(lambda: not site.pids("Model") and len(site.pids("Ingress")) == 1, what="the work to be freed")
    assert [count for count, _ in itertools.groupby(seen)] == [0, 1, 2]


def test_a_bad_key_fails_the_application_at_once(site, tmp_path):
    with pytest.raises(
        SetupError, match=r"Unknown key models\[0\].autoscaling.max_replica. Did you mean max_replicas\?$"
    ):
        site.deploy(write_model(tmp_path) | {"autoscaling": {"max_replica": 3}}, haproxy=False)


def test_the_handle_of_build_llm(site, tmp_path):
    from ray import serve

    site.start_serve(haproxy=False)
    limits = {"max_ongoing_requests": 1, "max_queued_requests": 1}
    handle = serve.run(scripted.build_llm({"models": [write_model(tmp_path) | limits]}), name="llm", route_prefix=None)
    body = {"prompt": [1], "seed": 5, "max_tokens": 100}

    async def main():
        (choice,) = (await handle.completions.remote(body | {"max_tokens": 3, "stream": True}))["choices"]
        assert choice["token_ids"] == reply_of(0, 5, 1, 3)
        with pytest.raises(UnknownModelError):
            await handle.completions.remote(body | {"model": "other"})
        with pytest.raises(RequestError, match="top_p") as refusal:
            await anext(handle.options(stream=True).stream_completions.remote(body | {"top_p": 7}))
        assert refusal.value.field == "top_p"

        endless = handle.options(stream=True).stream_completions.remote(body | {"max_tokens": 90_000})
        await anext(endless)
        queued = handle.options(stream=True).stream_completions.remote(body)
        await asyncio.sleep(1)
        with pytest.raises(OverloadedError):
            await handle.completions.remote(body)
        endless.cancel()
        tokens = []
        async for chunk in queued:
            if not tokens:
                site.kill("Model")
            tokens += chunk["choices"][0]["token_ids"]
        assert tokens == reply_of(0, 5, 1, 100)
        assert 'resumed_streams_total{model_name="m"} 1.0' in await handle.metrics.remote()

    asyncio.run(main())
