"""The figures that need no GPU: `python -m benchmarks.cpu [NAME ...]`."""

import importlib
import inspect
import math
import random
import sys
import timeit
from collections import deque

import torch
from transformers import AutoModelForCausalLM

from rayllm import LLM, SamplingParams
from rayllm.config import EngineConfig
from rayllm.engine.core import EngineCore
from rayllm.engine.request import SequenceRequest
from rayllm.engine.step import Capacity, Step, StepResult

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = "argparse collections decimal difflib doctest enum inspect json logging pathlib pickle random statistics"


def against_transformers() -> None:
    ours = LLM(MODEL, device="cpu")
    theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    for count in 1, 16:

        def prompts(count: int = count) -> torch.Tensor:
            return torch.randint(300, 30000, (count, 128))

        runs = {
            "rayllm": lambda: ours.generate(prompts(), params, use_tqdm=False),
            "transformers": lambda: theirs.generate(prompts(), do_sample=False, min_new_tokens=64, max_new_tokens=64),
        }
        rates = {name: count * 64 / min(timeit.repeat(run, number=1, repeat=3)) for name, run in runs.items()}
        print(f"{count} requests:", *(f"{name} {rate:.1f} tokens/s;" for name, rate in rates.items()))


def copying() -> None:
    passage = " ".join(importlib.import_module("heapq").__about__.split()[60:170])
    prompt = f"A passage:\n\n{passage}\n\nThe same passage again:\n\n{' '.join(passage.split()[:10])}"
    for drafter in None, "ngram":
        llm = LLM(MODEL, device="cpu", speculative_model=drafter, enable_prefix_caching=False)
        params = SamplingParams(temperature=0, max_tokens=96, ignore_eos=True)
        seconds = min(timeit.repeat(lambda: llm.generate(prompt, params, use_tqdm=False), number=1, repeat=3))  # noqa: B023
        accepted = llm.stats().draft_acceptance_rate
        print(f"drafts from {drafter}: {96 / seconds:.1f} tokens/s, {accepted:.0%} accepted")


def perplexity() -> None:
    """On the first 20,000 tokens of the docstrings of some standard modules, in pieces of 1,000."""
    modules = map(importlib.import_module, MODULES.split())
    members = (
        member
        for module in modules
        for member in (module, *vars(module).values())
        if callable(member) or member is module
    )
    text = "\n\n".join(dict.fromkeys(filter(None, map(inspect.getdoc, members))))
    for settings in {}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}:
        llm = LLM(MODEL, device="cpu", **settings)
        tokens = llm.llm_engine.input_processor.encode(text)
        pieces = [tokens[start : start + 1000] for start in range(0, 20_000, 1000)]
        outputs = llm.generate(pieces, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
        logprobs = [
            entry.logprob
            for output in outputs
            for position in output.prompt_logprobs[1:]
            for entry in position.values()
        ]
        print(settings, f"perplexity {math.exp(-sum(logprobs) / len(logprobs)):.3f} over {len(logprobs)} positions")


class NoModel:
    """An executor that takes no time, so that only the host's is left."""

    capacity = Capacity(256, 8192, block_size=16, device_pages=30_000)

    def __init__(self) -> None:
        self.rows: deque[int] = deque()

    def submit(self, step: Step) -> None:
        self.rows.append(len(step.slots))

    def collect(self) -> StepResult:
        return StepResult([[1]] * self.rows.popleft())


def host_step() -> None:
    """The two loops take turns, so that a slow spell of the machine falls on both."""
    loops = {waiting: EngineCore(NoModel(), EngineConfig()) for waiting in (100, 10_000)}
    params = SamplingParams(max_tokens=2000)
    for waiting, loop in loops.items():
        for number in range(NoModel.capacity.max_num_seqs + waiting):
            loop.add(SequenceRequest(number, random.choices(range(30000), k=32), 32, params, []))
    rounds = [[timeit.timeit(loop.step, number=160) / 160 for loop in loops.values()] for _ in range(8)]
    for loop, seconds in zip(loops.values(), zip(*rounds, strict=True), strict=True):
        print(f"256 running and {loop.stats().waiting} waiting: {min(seconds) * 1e6:.0f} us a step")


if __name__ == "__main__":
    known = {one.__name__: one for one in (against_transformers, copying, perplexity, host_step)}
    for name in sys.argv[1:] or known:
        known[name]()
