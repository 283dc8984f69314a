"""What each feature costs or gains on a GPU, with made-up weights.

python -m benchmarks.features [NAME ...]
"""

import sys
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.offline import GREEDY, STREAMS, WORKLOADS, Workload, speed, warm_speed
from benchmarks.shapes import (
    LLAMA_1B,
    LLAMA_8B,
    LLAMA_8B_EAGLE3,
    QWEN3_4B,
    QWEN3_30B_A3B,
    write_adapter,
    write_config,
    write_model,
)
from rayllm import LLM, LoRARequest
from rayllm.engine.scheduling.draft_length import AdaptiveDraftLength, SteadyDraftLength

scratch = TemporaryDirectory()
FOLDER = Path(scratch.name)
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 40},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
        },
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}
FORMATS = {
    "FP8 in blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "4 bits in groups of 128": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "8 bits in groups of 128": {"quant_method": "gptq", "bits": 8, "group_size": 128},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head", "*mlp.gate"]},
    "SqueezeLLM": {"quant_method": "squeezellm", "wbits": 4},
    "AQLM 1x16": {"quant_method": "aqlm", "num_codebooks": 1},
    "AQLM 2x8": {"quant_method": "aqlm", "num_codebooks": 2},
}


def start(config: dict[str, Any] = LLAMA_8B, **settings: Any) -> LLM:
    return LLM(write_model(FOLDER / "model", config), **{"load_format": "dummy", "max_model_len": 16384} | settings)


def report(llm: LLM, label: str, *names: str, **options: Any) -> None:
    print(f"{label}:", *(f"{name} {warm_speed(llm, WORKLOADS[name], **options)}" for name in names), flush=True)


def plain() -> None:
    with start() as llm:
        report(llm, f"bf16, cache of {llm.stats().cache_tokens}", "batch1", "batch32", "prefill", "long")


def controls() -> None:
    chat, streams = WORKLOADS["chat"], [(128, 256)] * 64
    extras = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5, "logprobs": 5}
    with start() as llm:
        print("chat", warm_speed(llm, chat))
        print("chat with penalties and logprobs", warm_speed(llm, Workload(chat.lengths, chat.sampling | extras)))
        print("64 streams", warm_speed(llm, Workload(streams, {})))
        print("64 streams under a schema", warm_speed(llm, Workload(streams, {"guided_json": SCHEMA})))


def drafts() -> None:
    def step_ms(label: str, **settings: Any) -> None:
        with start(**settings) as llm:
            warm_speed(llm, Workload([(128, 32)]))
            before, began = llm.stats().steps, time.perf_counter()
            rate = speed(llm, WORKLOADS["batch1"])
            each = (time.perf_counter() - began) * 1000 / (llm.stats().steps - before)
            accepted = llm.stats().draft_acceptance_rate
            print(f"{label}: {each:.2f} ms a step, {rate:.1f} tokens/s, {accepted:.1%} accepted")

    step_ms("no drafts")
    step_ms("a draft model", speculative_model=write_model(FOLDER / "draft", LLAMA_1B))
    update, AdaptiveDraftLength.update = AdaptiveDraftLength.update, lambda *_: None  # never back off
    step_ms("4 drafts in every step", speculative_model="ngram", num_speculative_tokens=4)
    AdaptiveDraftLength.update = update


def decode_step_ms(llm: LLM, streams: int) -> float:
    """From a short reply and a long one, so that the prompts cancel. Each is the best of three."""

    def seconds_and_steps(tokens: int) -> tuple[float, int]:
        before = llm.stats().steps
        return streams * tokens / speed(llm, Workload([(128, tokens)] * streams)), llm.stats().steps - before

    short, long = (min(seconds_and_steps(tokens) for _ in range(3)) for tokens in (8, 200))
    return 1000 * (long[0] - short[0]) / (long[1] - short[1])


def eagle3() -> None:
    """A random head misses. So this gives what drafts cost, and what a head that is of no use costs."""
    head = {"method": "eagle3", "model": str(write_config(FOLDER / "head", LLAMA_8B_EAGLE3))}
    prefill = Workload([(8192, 1)] * 4)
    with start() as llm:
        plain = {streams: decode_step_ms(llm, streams) for streams in (1, 32, 256)}
        plain_prefill = warm_speed(llm, prefill, passes=3)
        print("no drafts:", *(f"{n} streams {ms:.2f} ms;" for n, ms in plain.items()), "prefill", plain_prefill)
    with start(speculative_config=head | {"num_speculative_tokens": 3}) as llm:

        def compare(label: str, *counts: int) -> None:
            print(label, *(f"{n} streams {decode_step_ms(llm, n) / plain[n]:.3f} x;" for n in counts), flush=True)

        with patch.object(SteadyDraftLength, "update"):  # never back off
            compare("a step that drafts 3 and checks them:", 1, 32)
        compare("a step with a head that misses:", *plain)
        print(f"prefill with a head: {plain_prefill / warm_speed(llm, prefill, passes=3):.3f} x")
        print(f"{llm.stats().draft_acceptance_rate:.1%} accepted")


def adapters() -> None:
    eight = [LoRARequest(str(n), n, write_adapter(FOLDER / f"adapter{n}", LLAMA_8B, rank=16)) for n in range(8)]
    with start() as llm:
        report(llm, "adapters not enabled", "batch32")
    with start(enable_lora=True) as llm:
        report(llm, "adapters enabled, none used", "batch32")
        report(llm, "8 adapters", "batch32", lora_request=eight * 4)


def compare_formats(config: dict[str, Any], labels: Iterable[str], workloads: Collection[str]) -> None:
    cases = [("bf16", config, None), ("FP8", config, "fp8")]
    cases += [(label, config | {"quantization_config": FORMATS[label]}, None) for label in labels]
    for label, model, quantization in cases:
        with start(model, max_num_seqs=256, quantization=quantization) as llm:
            gigabytes = llm.llm_engine.core.executor.capacity.gpu_weight_bytes / 1e9
            report(llm, f"{label}, {gigabytes:.2f} GB", *workloads)


def formats() -> None:
    compare_formats(LLAMA_8B, FORMATS, [name for name in STREAMS if name != "agent"])


def fp8_cache() -> None:
    with start(kv_cache_dtype="fp8") as llm:
        report(llm, f"FP8 cache of {llm.stats().cache_tokens}", "long", "prefill")


def experts() -> None:
    compare_formats(QWEN3_30B_A3B, ["FP8 in blocks", "NVFP4"], STREAMS)


def small() -> None:
    for label, config in ("Llama-3.2-1B", LLAMA_1B), ("Qwen3-4B", QWEN3_4B):
        with start(config) as llm:
            report(llm, f"{label}'s shapes", "batch1", "streams1")


def context() -> None:
    with start(max_model_len=131072) as llm:
        speed(llm, Workload([(1024, 1)]))
        for length in 1024, 4096, 16384, 65536, 131071:
            print(f"first token after {length}: {length / speed(llm, Workload([(length, 1)], GREEDY)):.3f} s")


if __name__ == "__main__":
    features = plain, controls, drafts, eagle3, adapters, formats, fp8_cache, experts, small, context
    known = {feature.__name__: feature for feature in features}
    for name in sys.argv[1:] or known:
        known[name]()
