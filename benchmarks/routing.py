"""Cached tokens under rayllm's router and under Ray's default: `python -m benchmarks.routing`.

Two replicas, whose caches each hold 60% of 20 shared prefixes, serve 400 requests from 4 clients.
"""

import asyncio
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks.shapes import TINY, write_model
from rayllm.deployments import build_app
from rayllm.deployments.cluster.local import private_ray

PREFIXES, PREFIX_TOKENS, REQUESTS, CLIENTS = 20, 512, 400, 4


async def load() -> tuple[float, float]:
    rng = random.Random(0)
    prefixes = [rng.choices(range(256), k=PREFIX_TOKENS) for _ in range(PREFIXES)]

    async def client(session: aiohttp.ClientSession) -> int:
        cached = 0
        for _ in range(REQUESTS // CLIENTS):
            body = {"prompt": rng.choice(prefixes) + rng.choices(range(256), k=8), "max_tokens": 4}
            async with session.post("http://127.0.0.1:8000/v1/completions", json=body) as response:
                cached += (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        cached = sum(await asyncio.gather(*(client(session) for _ in range(CLIENTS))))
        await asyncio.sleep(2)  # until the replicas have reported
        (model,) = (await (await session.get("http://127.0.0.1:8000/status")).json())["models"]
    prompts = [engine["prompt_tokens"] for engine in model["engines"]]
    return cached / (REQUESTS * PREFIX_TOKENS), max(prompts) / sum(prompts)


def main(folder: Path) -> None:
    from ray import serve

    from rayllm.deployments import application

    engine = {
        "load_format": "dummy",
        "device": "cpu",
        "num_gpu_blocks_override": PREFIXES * PREFIX_TOKENS * 6 // 10 // 16,
    }
    model = {
        "model": str(write_model(folder, TINY)),
        "engine": engine,
        "autoscaling": {"min_replicas": 2, "max_replicas": 2},
    }
    for name, router, count in (
        ("rayllm's", application.ROUTER, 1),
        ("rayllm's", application.ROUTER, 2),
        ("Ray's", {}, 2),
    ):
        application.ROUTER = router
        serve.run(build_app({"models": [model], "ingress": {"min_replicas": count, "max_replicas": count}}))
        cached, busier = asyncio.run(load())
        print(
            f"{name} router, {count} ingresses: {cached:.1%} of the prefixes cached, {busier:.1%} to the busier replica"
        )
        serve.delete("default")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, private_ray(log_to_driver=False):
        main(Path(scratch))
