"""How long one costly request holds up another stream: `python -m benchmarks.stalls [NAME ...]`.

A server runs a tiny random model with SmolLM2's tokenizer, so that a step takes next to nothing. One stream reads
tokens while each costly request runs. The figure is its longest gap between two chunks.
"""

import json
import random
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

URL = "http://127.0.0.1:8000"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    **{"vocab_size": 49152, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "max_position_embeddings": 32768, "eos_token_id": 2},
}
LETTERS = "".join(random.Random(0).choices("abcdefgh", k=2**18))
CASES: dict[str, dict[str, Any]] = {
    "nothing": {},
    "first-grammar": {"guided_regex": "[a-z]+"},
    "3000-properties": {"guided_json": {"properties": {f"p{n}": {"type": "string"} for n in range(3000)}}},
    "262144-letters": {"guided_regex": LETTERS},
    "a{300000}": {"guided_regex": "a{300000}"},
    "slow-masks": {"guided_regex": "[xy]a{40000}", "n": 8},
    "4M-values": {"metadata": [0] * 4_000_000},
    "299000-values": {"stop_token_ids": [1000 + n % 100 for n in range(299_000)]},
    "74000-keys": {"metadata": dict.fromkeys(map(str, range(74_000)), 0)},
    "echo-logprobs": {"prompt": [*range(100, 600)], "echo": True, "logprobs": 20, "n": 32, "stream": True},
    "echo-logprobs-whole": {"prompt": [*range(100, 600)], "echo": True, "logprobs": 20, "n": 32},
}
# In a process of its own, so that making the costly request takes no time from the reader.
SEND = """import sys, urllib.request as r, urllib.error
try: print(r.urlopen(r.Request(sys.argv[1], input().encode(), {"Content-Type": "application/json"})).read() and 200)
except urllib.error.HTTPError as error: print(error.code)"""


def read_stream(times: list[float], done: threading.Event) -> None:
    body = json.dumps({"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True})
    request = urllib.request.Request(f"{URL}/v1/completions", body.encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        while response.readline() and not done.is_set():
            times.append(time.monotonic())


def measure(name: str) -> None:
    body = json.dumps({"prompt": "a", "max_tokens": 4} | CASES[name], separators=(",", ":"))
    times: list[float] = []
    reader = threading.Thread(target=read_stream, args=(times, done := threading.Event()))
    reader.start()
    time.sleep(1)
    began = time.monotonic()
    status = subprocess.check_output([sys.executable, "-c", SEND, f"{URL}/v1/completions"], input=body, text=True)
    took = time.monotonic() - began
    time.sleep(0.3)
    done.set()
    reader.join()
    gap = max(later - earlier for earlier, later in pairwise(times) if later > began)
    print(f"{name:20} {status.strip()} in {took:4.1f} s; the longest gap was {1000 * gap:4.0f} ms", flush=True)


def is_healthy() -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{URL}/health"):
        return True
    return False


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(CONFIG))
        flags = ["--load-format=dummy", "--device=cpu", "--tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct"]
        command = [sys.executable, "-m", "rayllm", "serve", scratch, "--max-num-batched-tokens=32", *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None and not is_healthy():
                    time.sleep(1)
                time.sleep(3)
                for case in sys.argv[1:] or CASES:
                    measure(case)
            finally:
                server.terminate()
