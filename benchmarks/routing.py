"""Cached tokens under rayllm's router and under Ray's default: `python -m benchmarks.routing`.

Two replicas, whose caches each hold 60% of 20 shared prefixes, serve 400 requests from 4 clients. How so few
prefixes fall between two replicas is luck, so the figures are means over eight sets of them.
"""

import asyncio
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import numpy as np

from benchmarks.shapes import TINY, write_model
from rayllm.deployments import build_app
from rayllm.deployments.cluster.local import private_ray

PREFIXES, PREFIX_TOKENS, REQUESTS, CLIENTS, ROUNDS = 20, 512, 400, 4, 8
URL = "http://127.0.0.1:8000"


async def prompt_tokens(session: aiohttp.ClientSession) -> list[int]:
    await asyncio.sleep(2)  # until the replicas have reported
    (model,) = (await (await session.get(f"{URL}/status")).json())["models"]
    return [engine["prompt_tokens"] for engine in model["engines"]]


async def load(seed: int) -> tuple[float, float]:
    rng = random.Random(seed)
    prefixes = [rng.choices(range(256), k=PREFIX_TOKENS) for _ in range(PREFIXES)]

    async def client(session: aiohttp.ClientSession) -> int:
        cached = 0
        for _ in range(REQUESTS // CLIENTS):
            body = {"prompt": rng.choice(prefixes) + rng.choices(range(256), k=8), "max_tokens": 4}
            async with session.post(f"{URL}/v1/completions", json=body) as response:
                cached += (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        before = await prompt_tokens(session)
        cached = sum(await asyncio.gather(*(client(session) for _ in range(CLIENTS))))
        prompts = [now - earlier for earlier, now in zip(before, await prompt_tokens(session), strict=True)]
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
        cached, busier = np.mean([asyncio.run(load(seed)) for seed in range(ROUNDS)], axis=0)
        print(
            f"{name} router, {count} ingresses: {cached:.1%} of the prefixes cached, {busier:.1%} to the busier replica"
        )
        serve.delete("default")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, private_ray(log_to_driver=False):
        main(Path(scratch))
