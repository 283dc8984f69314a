"""What the front door carries, with no GPU: `python -m benchmarks.streams`. It takes about 80 s on 16 cores.

It serves configs/llama3.yaml with workers that only sleep, and loads one replica and then four.
"""

import argparse
import asyncio
import gc
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from rayllm.cli.config_file import read_config
from rayllm.deployments.cluster.local import private_ray
from rayllm.deployments.cluster.proxy import HAPROXY_MODE, private_haproxy

ROLES = {"proxy": ("haproxy", "ProxyActor"), "ingress": ("Ingress",), "replica": ("Model-",), "core": ("Sleeping",)}
WARM_UP_S = 3.0


@dataclass
class Load:
    model: str
    streams: int
    input_tokens: int
    output_tokens: int
    seconds: float


@dataclass
class Tally:
    """Of what came within the measured window."""

    requests: int = 0
    chunks: int = 0
    tokens: int = 0
    first_token_s: list[float] = field(default_factory=list)
    gaps_s: list[float] = field(default_factory=list)


class Client(asyncio.Protocol):
    """Asks again and again on one connection. A full HTTP client would cost more for a chunk than the server does."""

    def __init__(self, load: Load, tally: Tally, window: tuple[float, float]) -> None:
        self.load, self.tally, self.window = load, tally, window
        self.failed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        # A shorter first reply, so that the streams do not all begin and end together.
        self.ask(random.randint(1, self.load.output_tokens))

    def ask(self, max_tokens: int) -> None:
        prompt = random.choices(range(32, 250), k=self.load.input_tokens)
        fields = {"model": self.load.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body = json.dumps(fields | {"stream": True, "ignore_eos": True}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self.transport.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        self.sent_at, self.last_at, self.tail = time.monotonic(), None, b""

    def data_received(self, data: bytes) -> None:
        now, tally = time.monotonic(), self.tally
        if (b'"error"' in data or data[:10] in (b"HTTP/1.1 4", b"HTTP/1.1 5")) and not self.failed.done():
            self.failed.set_exception(RuntimeError(data[:500]))
        counts = self.window[0] <= now < self.window[1]
        if chunks := data.count(b"data: {"):
            if counts:
                tally.chunks += chunks
                tally.tokens += data.count(b"~")
                (tally.gaps_s if self.last_at else tally.first_token_s).append(now - (self.last_at or self.sent_at))
            self.last_at = now
        self.tail = (self.tail + data)[-7:]
        if self.tail == b"\r\n0\r\n\r\n":
            tally.requests += counts
            self.ask(self.load.output_tokens)


def run_clients(port: int, load: Load, count: int, window: tuple[float, float]) -> Tally:
    async def main() -> Tally:
        loop, tally = asyncio.get_running_loop(), Tally()
        connections = [
            await loop.create_connection(lambda: Client(load, tally, window), "127.0.0.1", port) for _ in range(count)
        ]
        failures = [client.failed for _, client in connections]
        done, _ = await asyncio.wait(failures, timeout=window[1] - time.monotonic(), return_when="FIRST_COMPLETED")
        for transport, _ in connections:
            transport.abort()
        await asyncio.sleep(0)
        return done.pop().result() if done else tally

    gc.disable()  # or this process's own collections would count as gaps
    return asyncio.run(main())


def cpu_seconds() -> Counter[str]:
    used = Counter[str]()
    for process in psutil.Process().children(recursive=True):
        try:
            title, seconds = " ".join(process.cmdline()[:1]), sum(process.cpu_times()[:2])
        except psutil.Error:
            continue
        used.update({role: seconds for role, marks in ROLES.items() if any(mark in title for mark in marks)})
    return used


def measure(label: str, load: Load, port: int, pool: Executor, processes: int) -> float:
    """Prints the figures, and gives the tokens a second."""
    start = time.monotonic() + (WARM_UP_S if load.streams > 1 else 0.5)
    window, processes = (start, start + load.seconds), min(processes, load.streams)
    runs = [pool.submit(run_clients, port, load, load.streams // processes, window) for _ in range(processes)]
    time.sleep(start - time.monotonic())
    before = cpu_seconds()
    time.sleep(max(0, window[1] - time.monotonic()))
    used = cpu_seconds() - before
    tallies = [run.result() for run in runs]
    requests, chunks, tokens = (sum(getattr(one, name) for one in tallies) for name in ("requests", "chunks", "tokens"))
    firsts, gaps = ([s for one in tallies for s in getattr(one, name)] for name in ("first_token_s", "gaps_s"))
    print(f"{label}: {tokens / load.seconds:.0f} tokens/s, {requests / load.seconds:.0f} requests/s", end="")
    print(f"; TTFT, median {1000 * statistics.median(firsts or [0]):.1f} ms", end="")
    if len(gaps) > 1:
        cuts = statistics.quantiles(gaps, n=100)
        print(f"; gap, median {1000 * cuts[49]:.1f} ms, p99 {1000 * cuts[98]:.0f} ms", end="")
    unit, count = ("request", requests) if load.output_tokens == 1 else ("chunk", chunks)
    costs = ", ".join(f"{role} {1e6 * used[role] / max(count, 1):.0f}" for role in ROLES)
    print(f"; {tokens / max(chunks, 1):.2f} tokens a chunk\n    CPU us for each {unit}: {costs}", flush=True)
    return tokens / load.seconds


def deploy(options: argparse.Namespace, folder: Path, haproxy: dict[str, str]) -> None:
    from benchmarks.shapes import TINY, write_model
    from rayllm.deployments.cluster import launch

    config = read_config(Path(__file__).parents[1] / "configs/llama3.yaml")
    config["http_options"]["port"] = options.port
    env_vars = config["controller_options"]["runtime_env"]["env_vars"]
    env_vars |= haproxy | {HAPROXY_MODE: "0" if options.python_proxy else "1"}
    (application,) = config["applications"]
    application["import_path"] = "benchmarks.sleeping:build_app"
    engine = {"device": "cpu", "max_num_seqs": 1024, "max_model_len": 1024}
    model = {"model": str(write_model(folder / "model", TINY)), "engine": engine}
    application["args"] = {
        "ingress": {"min_replicas": options.ingresses, "max_replicas": options.ingresses},
        "models": [
            model | {"name": str(count), "autoscaling": {"min_replicas": count, "max_replicas": count}}
            for count in {1, options.replicas}
        ],
    }
    names = launch.deploy(config)
    while launch.not_ready(names):
        time.sleep(0.5)
    time.sleep(2)  # until the proxy has every ingress


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--ingresses", type=int, default=8)
    parser.add_argument("--streams", type=int, default=256, help="for each replica")
    parser.add_argument("--clients", type=int, default=3, help="processes that send the load")
    parser.add_argument("--seconds", type=float, default=6, help="for each measurement")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--python-proxy", action="store_true")
    options = parser.parse_args()
    streams, many, seconds = options.streams, options.replicas, options.seconds
    with (
        ProcessPoolExecutor(options.clients, get_context("fork")) as pool,
        TemporaryDirectory() as scratch,
        private_haproxy() as haproxy,
    ):
        pool.submit(int).result()  # forks them all before Ray has threads
        with private_ray(namespace="serve", log_to_driver=False):
            deploy(options, Path(scratch), haproxy)
            common = options.port, pool, options.clients
            measure("1 stream", Load("1", 1, 512, 16, seconds / 3), *common)
            one = measure(f"1 replica, {streams} streams", Load("1", streams, 512, 256, seconds), *common)
            if many > 1:
                load = Load(str(many), many * streams, 512, 256, seconds)
                print(
                    f"    {measure(f'{many} replicas, {load.streams} streams', load, *common) / one:.2f} x one replica"
                )
            measure("Short requests", Load(str(many), many * 24, 16, 1, seconds), *common)


if __name__ == "__main__":
    main()
