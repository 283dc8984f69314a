"""Times what an RL loop does between rollouts, with Llama-3.1-8B's shapes. It needs a whole card of 80 GB.

python -m benchmarks.rl [--quantization fp8]

The targets are under 1 s for an update from GPU tensors, and under 3 s each for sleep and wake_up.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.shapes import LLAMA_8B, projections, write_model
from rayllm import LLM, SamplingParams

GIB = 2**30
ROUNDS = 3


def trainer_tensors() -> dict[str, torch.Tensor]:
    hidden, table = LLAMA_8B["hidden_size"], (LLAMA_8B["vocab_size"], LLAMA_8B["hidden_size"])
    shapes = projections(LLAMA_8B) | {"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,)}
    for layer in range(LLAMA_8B["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{place}_layernorm": (hidden,) for place in ("input", "post_attention")}
    return {
        f"{module}.weight": torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(len(shape) == 1, 0.02)
        for module, shape in shapes.items()
    }


def timed(name: str, action: Callable[[], object]) -> None:
    began = time.perf_counter()
    action()
    torch.cuda.synchronize()
    print(f"{name:24} {time.perf_counter() - began:6.2f} s", flush=True)


def free_gib() -> float:
    return torch.cuda.mem_get_info()[0] / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization")
    quantization = parser.parse_args().quantization
    tensors = trainer_tensors()
    before = free_gib()
    with tempfile.TemporaryDirectory() as folder:
        began, model = time.perf_counter(), write_model(Path(folder), LLAMA_8B)
        llm = LLM(model, load_format="dummy", quantization=quantization, enable_sleep_mode=True)
        print(f"{'start, with pinning':24} {time.perf_counter() - began:6.2f} s", flush=True)

    def tokens() -> list[int]:
        params = SamplingParams(max_tokens=32, seed=0, ignore_eos=True)
        return llm.generate([list(range(1000, 1500))], params, use_tqdm=False)[0].outputs[0].token_ids

    tokens()
    taken = before - free_gib()
    for _ in range(ROUNDS):
        timed("update_weights", lambda: llm.update_weights(tensors))
    expected = tokens()
    for level in [1] * ROUNDS + [2]:
        timed(f"sleep(level={level})", lambda level=level: llm.sleep(level))
        print(f"    of {taken:.1f} GiB, it gave back {1 - (before - free_gib()) / taken:.1%}")
        if level == 2:
            timed("update_weights, asleep", lambda: llm.update_weights(tensors))
        timed("wake_up", llm.wake_up)
        assert tokens() == expected


if __name__ == "__main__":
    main()
