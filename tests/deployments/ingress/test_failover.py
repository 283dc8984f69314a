"""A stream outlives its replica, with a real engine."""

import asyncio

import pytest

from rayllm.deployments import IMPORT_PATH

pytestmark = pytest.mark.slow


def test_streams_survive_a_worker_and_a_node(site, tiny):
    # Each node has one of `rank`, so the two stages lie on both.
    engine = {"pipeline_parallel_size": 2, "skip_tokenizer_init": True}
    model = {"model": tiny, "engine": engine, "resources": {"custom": {"rank": 1}}}
    site.deploy(model, application={"import_path": IMPORT_PATH})
    assert len({actor["Address"]["NodeID"] for actor in site.actors("WorkerActor")}) == 2

    def kill_node():
        site.cluster.remove_node(site.away, allow_graceful=False)
        site.add_node()

    async def run(*disasters):
        tokens = [[] for _ in range(4)]
        options = {"max_tokens": 250, "temperature": 0.9}
        streams = asyncio.gather(*(site.stream(one, seed=n, prompt=[n], **options) for n, one in enumerate(tokens)))
        for disaster in disasters:
            before = max(map(len, tokens))
            await site.until(lambda before=before: min(map(len, tokens)) > before + 20)
            disaster()  # not in a thread: Ray starts nodes only from the main one
        return await streams

    assert asyncio.run(run(lambda: site.kill("WorkerActor"), kill_node)) == asyncio.run(run())
    assert site.counter("resumed_streams_total") == 8
