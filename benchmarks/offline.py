"""Tokens a second through `LLM.generate`, for rayllm or for vLLM.

python -m benchmarks.offline {rayllm,vllm} MODEL [--passes 3] [--settings '{"quantization": "fp8"}']
python -m benchmarks.offline rayllm Qwen/Qwen3.5-27B --dummy    needs only the model's config.json
"""

import argparse
import importlib
import json
import random
import time
from typing import Any, NamedTuple

GREEDY = {"temperature": 0.0}
SAMPLED = {"temperature": 1.0, "detokenize": False}  # so that a mixture's tokens spread over its experts
DUMMY = {"load_format": "dummy", "skip_tokenizer_init": True, "language_model_only": True, "max_num_seqs": 256}
VLLM_EXTENSION = "benchmarks.vllm_weights.Extension"
COUNTING_EXTENSION = "benchmarks.vllm_compiles.Extension"  # leaves the weights alone
MAX_STALLED_PASSES = 30
tokens = random.Random(1)  # never the same prompt twice, so the prefix cache cannot help


class Workload(NamedTuple):
    lengths: list[tuple[int, int]]  # of each prompt and its reply
    sampling: dict[str, Any] = GREEDY
    shared: int = 0  # tokens that all prompts begin with
    turns: int = 1  # each later one sends the conversation so far, and as long a prompt again


def conversations(count: int) -> list[tuple[int, int]]:
    rng = random.Random(0)
    drawn = [(rng.lognormvariate(5.2, 0.9), rng.lognormvariate(4.9, 0.9)) for _ in range(count)]
    return [(min(max(int(prompt), 4), 2048), min(max(int(reply), 4), 512)) for prompt, reply in drawn]


OFFLINE = {
    "batch1": Workload([(128, 512)]),
    "batch32": Workload([(512, 256)] * 32),
    "short": Workload([(128, 128)] * 1024),
    "long": Workload([(1024, 256)] * 256),
    "prefill": Workload([(8192, 1)] * 16),
    "chat": Workload(conversations(1000), {"temperature": 0.8, "top_p": 0.95}),
}
STREAMS = {
    "streams1": Workload([(128, 384)], SAMPLED),
    **{f"streams{count}": Workload([(128, 256)] * count, SAMPLED) for count in (32, 128, 256)},
    "prefill8": Workload([(8192, 1)] * 8, SAMPLED),
    "agent": Workload([(256, 96)] * 48, SAMPLED, shared=4096, turns=4),
}
WORKLOADS = OFFLINE | STREAMS


def noise(length: int) -> list[int]:
    return tokens.choices(range(300, 30000), k=length)


def speed(llm: Any, workload: Workload, engine: str = "rayllm", **options: Any) -> float:
    """Of the replies; or of the prompts, where each reply is one token."""
    make_params = importlib.import_module(engine).SamplingParams
    params = [make_params(max_tokens=n, ignore_eos=True, **workload.sampling) for _, n in workload.lengths]
    histories, seconds, made = [noise(workload.shared)] * len(params), 0.0, 0
    for _ in range(workload.turns):
        prompts = [history + noise(n) for history, (n, _) in zip(histories, workload.lengths, strict=True)]
        began = time.perf_counter()
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False, **options)
        seconds += time.perf_counter() - began
        replies = [list(output.outputs[0].token_ids) for output in outputs]
        histories = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        made += sum(map(len, replies))
    return (made if made > len(params) else sum(n for n, _ in workload.lengths)) / seconds


def count_compiles(llm: Any, engine: str) -> int:
    return sum(llm.collective_rpc("count_compiles")) if engine == "vllm" else 0


def time_passes(
    llm: Any, workload: Workload, engine: str, passes: int, **options: Any
) -> tuple[list[float], list[float]]:
    """The speeds of the passes that count, and of those that stalled on a compiler, which would flatter rayllm."""
    speed(llm, Workload([(min(n, 64), 4) for n, _ in workload.lengths], workload.sampling), engine, **options)
    counted: list[float] = []
    stalled: list[float] = []
    while len(counted) < passes and len(stalled) < MAX_STALLED_PASSES:
        before = count_compiles(llm, engine)
        rate = round(speed(llm, workload, engine, **options), 1)
        (counted if count_compiles(llm, engine) == before else stalled).append(rate)
    return counted, stalled


def warm_speed(llm: Any, workload: Workload, passes: int = 1, **options: Any) -> float:
    return max(time_passes(llm, workload, "rayllm", passes, **options)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["rayllm", "vllm"])
    parser.add_argument("model")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, help="default: the first six; with --dummy, the rest"
    )
    parser.add_argument("--dummy", action="store_true", help="random weights, and no tokenizer")
    parser.add_argument("--own-weights", action="store_true", help="with --dummy, vLLM makes up its own")
    parser.add_argument("--passes", type=int, default=3, help="the fastest counts; one that compiles is run again")
    parser.add_argument("--settings", type=json.loads, default={}, help="keywords of LLM, as JSON")
    given, began = parser.parse_args(), time.perf_counter()
    settings = {"max_model_len": 16384} | (DUMMY if given.dummy else {})
    if given.engine == "vllm":
        equal_weights = given.dummy and not given.own_weights
        settings["worker_extension_cls"] = VLLM_EXTENSION if equal_weights else COUNTING_EXTENSION
    llm = importlib.import_module(given.engine).LLM(given.model, **settings | given.settings)
    speed(llm, Workload([(16, 1)], SAMPLED), given.engine)
    print(f"first token after {time.perf_counter() - began:.1f} s")
    for name in given.workloads or (STREAMS if given.dummy else OFFLINE):
        counted, stalled = time_passes(llm, WORKLOADS[name], given.engine, given.passes)
        left_out = f"; left out for compiling: {stalled}" if stalled else ""
        print(f"{name} {max(counted, default='has no figure')}, the best of {counted}{left_out}", flush=True)


if __name__ == "__main__":
    main()
