"""Sends streamed completions to an OpenAI-compatible server, and times their chunks."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import msgspec

from rayllm.errors import SetupError

TOKEN_IDS = range(32, 250)  # in any vocabulary


@dataclass
class Timing:
    sent: float = field(default_factory=time.perf_counter)
    chunks: list[float] = field(default_factory=list)
    tokens: int = 0
    error: str | None = None


@dataclass
class Load:
    url: str
    key: str | None
    input_tokens: int
    output_tokens: int

    async def run(self, model: str | None, count: int, concurrency: int, rate: float | None) -> list[Timing]:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(sock_read=900)
        async with aiohttp.ClientSession(headers=headers, connector=connector, timeout=timeout) as session:
            name = model or await self.first_model(session)
            room = asyncio.Semaphore(concurrency)

            async def when_there_is_room() -> Timing:
                async with room:
                    return await self.complete(session, name)

            tasks = []
            for _ in range(count):
                tasks.append(asyncio.create_task(when_there_is_room()))
                await asyncio.sleep(random.expovariate(rate) if rate else 0)
            return await asyncio.gather(*tasks)

    async def first_model(self, session: aiohttp.ClientSession) -> str:
        try:
            async with session.get(f"{self.url}/models", raise_for_status=True) as response:
                return (await response.json())["data"][0]["id"]
        except (aiohttp.ClientError, LookupError) as error:
            raise SetupError(f"{self.url}/models lists no model: {error}") from None

    async def complete(self, session: aiohttp.ClientSession, model: str) -> Timing:
        body = {"model": model, "prompt": random.choices(TOKEN_IDS, k=self.input_tokens), "temperature": 0}
        body |= {
            "max_tokens": self.output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        timing = Timing()
        try:
            async with session.post(f"{self.url}/completions", json=body) as response:
                if not response.ok:
                    raise ValueError(f"{response.status} {(await response.text())[:200]}")
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        read_event(msgspec.json.decode(line[6:]), timing)
            if not timing.tokens:
                raise ValueError("the stream ended without `usage`")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            timing.error = str(error) or type(error).__name__
        return timing


def read_event(event: dict[str, Any], timing: Timing) -> None:
    if event.get("error"):
        raise ValueError(str(event["error"])[:200])
    if event.get("choices"):
        timing.chunks.append(time.perf_counter())
    if event.get("usage"):
        timing.tokens = event["usage"]["completion_tokens"]


def summarize(timings: list[Timing]) -> dict[str, Any]:
    done = [timing for timing in timings if not timing.error]
    seconds = max((one.chunks[-1] for one in done), default=time.perf_counter()) - min(one.sent for one in timings)
    return {
        "completed": len(done),
        "errors": Counter(timing.error for timing in timings if timing.error),
        "seconds": seconds,
        "requests_per_s": len(done) / seconds,
        "output_tokens": sum(timing.tokens for timing in done),
        "output_tokens_per_s": sum(timing.tokens for timing in done) / seconds,
        "first_token_ms": percentiles([one.chunks[0] - one.sent for one in done]),
        "per_token_ms": percentiles(
            [(one.chunks[-1] - one.chunks[0]) / (one.tokens - 1) for one in done if one.tokens > 1]
        ),
        "chunk_gap_ms": percentiles([later - earlier for one in done for earlier, later in pairwise(one.chunks)]),
    }


def percentiles(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{share}": 1000 * ordered[len(ordered) * share // 100] for share in (50, 90, 99) if ordered}
