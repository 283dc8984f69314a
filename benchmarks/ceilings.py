"""The most that an H200 could make of each workload with Llama-3.1-8B in bf16: `python -m benchmarks.ceilings`."""

import math

from benchmarks.offline import OFFLINE, Workload
from benchmarks.shapes import LLAMA_8B, projections

# From NVIDIA's data sheet, for the SXM card.
BYTES_PER_S = 4.8e12
FLOPS = 989e12


def ceiling(workload: Workload) -> float:
    """As if reading and arithmetic overlapped wholly, and nothing else took time."""
    layers, hidden = LLAMA_8B["num_hidden_layers"], LLAMA_8B["hidden_size"]
    layer_weights = sum(map(math.prod, projections(LLAMA_8B).values()))
    head_weights = LLAMA_8B["vocab_size"] * hidden
    cached_per_token = 2 * layers * hidden * LLAMA_8B["num_key_value_heads"] // LLAMA_8B["num_attention_heads"]

    numbers_read = max(reply for _, reply in workload.lengths) * (layer_weights + head_weights)
    multiply_adds = 0
    for prompt, reply in workload.lengths:
        length = prompt + reply - 1
        numbers_read += sum(range(prompt, length)) * cached_per_token
        multiply_adds += length * layer_weights + reply * head_weights + length**2 * layers * hidden
    seconds = max(2 * numbers_read / BYTES_PER_S, 2 * multiply_adds / FLOPS)
    prompts, replies = map(sum, zip(*workload.lengths, strict=True))
    return (replies if replies > len(workload.lengths) else prompts) / seconds


if __name__ == "__main__":
    for name, workload in OFFLINE.items():
        print(name, round(ceiling(workload)))
