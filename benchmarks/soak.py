"""Twenty minutes of mixed traffic on a CPU, with a replica killed every three: `python -m benchmarks.soak`.

Every request is seeded, so each answer must equal the first that the same request got.
"""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import psutil

from benchmarks.shapes import TINY, write_adapter, write_model
from rayllm.deployments import build_app
from rayllm.deployments.cluster.local import private_ray

URL = "http://127.0.0.1:8000"
KILL_EVERY_S, CLIENTS = 180, 6
DIGIT = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"], "additionalProperties": False}
KINDS = {
    "chat": {"ignore_eos": True, "n": 2},
    "tools": {"tools": [{"function": {"name": "f", "parameters": DIGIT}}], "tool_choice": {"function": {"name": "f"}}},
    "schema": {"guided_json": DIGIT},
    "adapter": {"model": "tuned", "ignore_eos": True},
    "hang-up": {"ignore_eos": True, "max_tokens": 900},
    "bad": {"top_p": 7},
}


async def ask(session: aiohttp.ClientSession, kind: str, seed: int) -> object:
    body = {"messages": [{"role": "user", "content": "word " * seed}], "seed": seed, "max_tokens": 150, "stream": True}
    async with session.post(f"{URL}/v1/chat/completions", json=body | KINDS[kind]) as response:
        if kind in ("hang-up", "bad") or not response.ok:
            return response.status
        texts = ["", ""]
        for line in (await response.read()).splitlines()[:-2:2]:
            (choice,) = json.loads(line[6:])["choices"]
            calls = "".join(call["function"]["arguments"] for call in choice["delta"].get("tool_calls", ()))
            texts[choice["index"]] += (choice["delta"]["content"] or "") + calls + (choice["finish_reason"] or "")
        return texts


def processes(*marks: str) -> list[psutil.Process]:
    return [child for child in psutil.Process().children(recursive=True) if any(mark in title(child) for mark in marks)]


def title(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline()[:1])
    except psutil.Error:
        return ""


def own_memory(process: psutil.Process) -> int:
    """Without mapped files, whose pages the system may take back, which would hide a leak."""
    info = process.memory_info()
    return info.rss - info.shared


def memory() -> dict[psutil.Process, int]:
    lasting = processes("Ingress", "ProxyActor", "Monitor", "ServeController", "gcs_server", "raylet")
    return {process: own_memory(process) for process in lasting}


def growth_since(early: dict[psutil.Process, int]) -> dict[str, float]:
    return {process.name(): round(own_memory(process) / size - 1, 3) for process, size in early.items()}


async def soak(seconds: float) -> bool:
    end, outcomes = time.monotonic() + seconds, Counter[str]()
    answers: dict[tuple[str, int], object] = {
        (kind, seed): status for kind, status in (("bad", 400), ("hang-up", 200)) for seed in range(20)
    }

    async def client() -> None:
        while time.monotonic() < end:
            request = random.choice(list(KINDS)), random.randrange(20)
            answer = await ask(session, *request)
            is_right = answers.setdefault(request, answer) == answer and (
                request[0] in ("bad", "hang-up") or isinstance(answer, list)
            )
            outcomes[request[0] if is_right else "WRONG"] += 1

    async def killer() -> None:
        while time.monotonic() + KILL_EVERY_S < end:
            await asyncio.sleep(KILL_EVERY_S)
            random.choice(processes("Model-")).kill()
            outcomes["replicas killed"] += 1

    async with aiohttp.ClientSession() as session:
        traffic = asyncio.gather(killer(), *(client() for _ in range(CLIENTS)))
        await asyncio.sleep(min(120, seconds))
        early = memory()
        while not (await asyncio.wait([traffic], timeout=60))[0]:
            print(f"{outcomes.total()} so far; growth of memory: {growth_since(early)}", flush=True)
        await traffic
        await asyncio.sleep(5)
        (load,) = (await (await session.get(f"{URL}/status")).json())["models"]
    growth = growth_since(early)
    print(dict(outcomes), f"at the end: {load}", f"growth of memory since minute two: {growth}", sep="\n")
    holds_no_block = [engine["cache_usage"] for engine in load["engines"]] == [0, 0]
    return not outcomes["WRONG"] and holds_no_block and max(growth.values()) <= 0.1


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, private_ray(log_to_driver=False):
        from ray import serve

        model = {
            "model": str(write_model(Path(scratch), TINY)),
            "engine": {"load_format": "dummy", "device": "cpu", "num_gpu_blocks_override": 128},
            "adapters": {"tuned": str(write_adapter(Path(scratch, "tuned"), TINY, rank=8))},
            "autoscaling": {"min_replicas": 2, "max_replicas": 2},
        }
        serve.run(build_app({"models": [model]}), logging_config={"enable_access_log": False})
        sys.exit(not asyncio.run(soak(60 * float(sys.argv[1] if sys.argv[1:] else 20))))
