"""`configs/llama3.yaml` with made-up weights. It needs a whole card of 80 GB."""

import asyncio
import json
import random

import aiohttp
import psutil
import pytest
import torch

from benchmarks.shapes import LLAMA_8B, write_model
from tests.servers import serve_run, write_config

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
SEEDED = {"prompt": list(range(1000, 1700)), "seed": 7, "temperature": 0.8, "top_p": 0.95, "max_tokens": 48}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def edit(args):
        args["models"][0]["model"] = str(write_model(folder / "model", LLAMA_8B))
        args["models"][0]["engine"]["load_format"] = "dummy"

    folder, free_before = tmp_path_factory.mktemp("server"), torch.cuda.mem_get_info()[0]
    config, url = write_config(folder, "llama3.yaml", edit)
    with serve_run(config, url, folder) as process:
        yield url, psutil.Process(process.pid), free_before


async def stream(url, body, on_chunk=lambda count: None):
    texts = []
    async with aiohttp.request(
        "POST",
        f"{url}/v1/completions",
        json=body | {"stream": True, "ignore_eos": True},
        raise_for_status=True,
    ) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                texts.append(json.loads(line[6:])["choices"][0]["text"])
                on_chunk(len(texts))
    return "".join(texts)


def test_one_request_200_times_amid_changing_traffic(server):
    (url, _, free_before), rng = server, random.Random(0)

    async def after_a_while(body):
        await asyncio.sleep(6 * rng.random() ** 3)
        return await stream(url, body)

    async def main():
        traffic = [
            {"prompt": rng.choices(range(30000), k=rng.randint(1, 900)), "max_tokens": rng.randint(1, 200)}
            for _ in range(256)
        ]
        repeats = [SEEDED | {"cache_salt": str(number % 50)} for number in range(200)]
        return await asyncio.gather(*map(after_a_while, repeats + traffic))

    assert len(set(asyncio.run(main())[:200])) == 1
    free, total = torch.cuda.mem_get_info()
    print(f"The server holds {(free_before - free) / total:.3f} of the card.")
    assert free_before - free <= 0.92 * total


@pytest.mark.parametrize("title", ["ray::WorkerActor", "ray::ServeReplica:llm:Model"], ids=["worker", "replica"])
def test_a_stream_whose_process_is_killed_equals_a_calm_one(server, title):
    url, process, _ = server
    (victim,) = [child for child in process.children(recursive=True) if title in " ".join(child.cmdline())]
    body = SEEDED | {"max_tokens": 200}
    calm = asyncio.run(stream(url, body))
    assert asyncio.run(stream(url, body, lambda count: count == 60 and victim.kill())) == calm
    assert not victim.is_running()
