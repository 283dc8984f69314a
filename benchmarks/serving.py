"""Starts a server, and loads it over HTTP at 1, 32 and 256 streams: `python -m benchmarks.serving {rayllm,vllm}`.

Each server has its defaults, Llama-3.1-8B's shapes and dummy weights. The client is that of `rayllm bench`, with 512
tokens in and 256 out. Other flags go to the server.
"""

import argparse
import asyncio
import gc
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.offline import VLLM_EXTENSION
from benchmarks.shapes import LLAMA_8B, TINY, write_model
from rayllm.cli.load import Load, summarize

COMMANDS = {"rayllm": [sys.executable, "-m", "rayllm", "serve"], "vllm": ["vllm", "serve"]}
SHAPES = {"8b": LLAMA_8B | {"max_position_embeddings": 16384}, "tiny": TINY}
REQUESTS_PER_STREAM = 3


def wait_until_healthy(server: subprocess.Popen, url: str) -> None:
    while server.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return
        time.sleep(0.1)
    sys.exit("The server ended before it was healthy.")


def measure(url: str, streams: int, requests: int, output_tokens: int) -> str:
    figures = summarize(asyncio.run(Load(f"{url}/v1", None, 512, output_tokens).run(None, requests, streams, None)))
    if figures["errors"]:
        sys.exit(f"Requests failed: {figures['errors']}")
    gaps = figures["chunk_gap_ms"] or {"p50": 0, "p99": 0}
    return (
        f"{figures['output_tokens_per_s']:.1f} tokens/s; TTFT, median {figures['first_token_ms']['p50']:.1f} ms; "
        f"gap, median {gaps['p50']:.1f} ms, p99 {gaps['p99']:.1f} ms"
    )


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=COMMANDS)
    parser.add_argument("--shapes", choices=SHAPES, default="8b")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--port", type=int, default=8000)
    options, flags = parser.parse_known_args()
    if options.engine == "vllm":
        flags = ["--worker-extension-cls", VLLM_EXTENSION, *flags]
    flags += ["--load-format", "dummy", "--host", "127.0.0.1", "--port", str(options.port)]
    model, url = write_model(scratch, SHAPES[options.shapes]), f"http://127.0.0.1:{options.port}"
    began = time.monotonic()
    with subprocess.Popen([*COMMANDS[options.engine], model, *flags], stdout=sys.stderr) as server:
        try:
            wait_until_healthy(server, url)
            print(f"{options.engine}: healthy after {time.monotonic() - began:.1f} s", flush=True)
            gc.disable()  # or this process's own collections would count as gaps
            measure(url, 8, 8, 8)  # to warm up
            print(f"A lone stream's first token, of 21: {measure(url, 1, 21, 2).split('; ')[1]}", flush=True)
            for streams in options.streams:
                print(f"{streams} streams: {measure(url, streams, REQUESTS_PER_STREAM * streams, 256)}", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
