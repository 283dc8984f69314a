"""A stream outlives its replica, with a real engine."""

import asyncio

import pytest

from rayllm.deployments import IMPORT_PATH
from tests.images.models import Reference, as_url, noise

pytestmark = pytest.mark.slow


def test_streams_of_a_hybrid_about_images_survive_a_worker_and_a_node(site, tmp_path):
    """One stage holds the recurrent state and the vision tower, and the other the keys and values."""
    engine = {"pipeline_parallel_size": 2, "num_gpu_blocks_override": 256}
    # Each node has one of `rank`, so the two stages lie on both.
    model = {"model": str(Reference(tmp_path, "qwen3_5").folder), "engine": engine}
    model["resources"] = {"custom": {"rank": 1}}
    site.deploy(model, application={"import_path": IMPORT_PATH})
    assert len({actor["Address"]["NodeID"] for actor in site.actors("WorkerActor")}) == 2

    def kill_node():
        site.cluster.remove_node(site.away, allow_graceful=False)
        site.add_node()

    def ask(tokens, number):
        """The first has no image."""
        image = {"type": "image_url", "image_url": {"url": as_url(noise(40, 24, number))}}
        messages = [{"role": "user", "content": [image] * (number > 0) + [{"type": "text", "text": "Well?"}]}]
        return site.stream(tokens, messages=messages, max_tokens=150, temperature=0.9)

    async def run(*disasters):
        tokens = [[] for _ in range(4)]
        streams = asyncio.gather(*map(ask, tokens, range(4)))
        for disaster in disasters:
            before = max(map(len, tokens))
            await site.until(lambda before=before: min(map(len, tokens)) > before + 20)
            disaster()  # not in a thread: Ray starts nodes only from the main one
        await streams
        return tokens

    calm = asyncio.run(run())
    assert len(set(map(tuple, calm))) == 4, "with one seed, only the images tell the replies apart"
    assert asyncio.run(run(lambda: site.kill("WorkerActor"), kill_node)) == calm
    assert site.counter("resumed_streams_total") == 8
