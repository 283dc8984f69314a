"""Tokens a second through `LLM.generate`, for rayllm or for vLLM.

python -m benchmarks.offline {rayllm,vllm} MODEL [--passes 3] [--settings '{"quantization": "fp8"}']
"""

import argparse
import importlib
import json
import random
import time
from typing import Any, NamedTuple

GREEDY = {"temperature": 0.0}
tokens = random.Random(1)  # never the same prompt twice, so the prefix cache cannot help


class Workload(NamedTuple):
    lengths: list[tuple[int, int]]  # of each prompt and its reply
    sampling: dict[str, Any] = GREEDY


def conversations(count: int) -> list[tuple[int, int]]:
    rng = random.Random(0)
    drawn = [(rng.lognormvariate(5.2, 0.9), rng.lognormvariate(4.9, 0.9)) for _ in range(count)]
    return [(min(max(int(prompt), 4), 2048), min(max(int(reply), 4), 512)) for prompt, reply in drawn]


WORKLOADS = {
    "batch1": Workload([(128, 512)]),
    "batch32": Workload([(512, 256)] * 32),
    "short": Workload([(128, 128)] * 1024),
    "long": Workload([(1024, 256)] * 256),
    "prefill": Workload([(8192, 1)] * 16),
    "chat": Workload(conversations(1000), {"temperature": 0.8, "top_p": 0.95}),
}


def speed(llm: Any, workload: Workload, engine: str = "rayllm", **options: Any) -> float:
    """Of the replies; or of the prompts, where each reply is one token."""
    make_params = importlib.import_module(engine).SamplingParams
    prompts = [{"prompt_token_ids": tokens.choices(range(300, 30000), k=n)} for n, _ in workload.lengths]
    params = [make_params(max_tokens=n, ignore_eos=True, **workload.sampling) for _, n in workload.lengths]
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False, **options)
    seconds = time.perf_counter() - began
    made = sum(len(output.outputs[0].token_ids) for output in outputs)
    return (made if made > len(prompts) else sum(n for n, _ in workload.lengths)) / seconds


def warm_speed(llm: Any, workload: Workload, engine: str = "rayllm", passes: int = 1, **options: Any) -> float:
    speed(llm, Workload([(min(n, 64), 4) for n, _ in workload.lengths], workload.sampling), engine, **options)
    return round(max(speed(llm, workload, engine, **options) for _ in range(passes)), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["rayllm", "vllm"])
    parser.add_argument("model")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--passes", type=int, default=3, help="the fastest counts")
    parser.add_argument("--settings", type=json.loads, default={}, help="keywords of LLM, as JSON")
    given, began = parser.parse_args(), time.perf_counter()
    llm = importlib.import_module(given.engine).LLM(given.model, **{"max_model_len": 16384} | given.settings)
    speed(llm, Workload([(16, 1)]), given.engine)
    print(f"first token after {time.perf_counter() - began:.1f} s")
    for name in given.workloads:
        print(name, warm_speed(llm, WORKLOADS[name], given.engine, given.passes), flush=True)


if __name__ == "__main__":
    main()
