"""Models with the shapes of well-known ones, and made-up weights, so that nothing need be downloaded.

python -m benchmarks.shapes FOLDER    writes Llama-3.1-8B's shapes with weights that any engine loads
"""

import itertools
import json
import string
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "eos_token_id": 128255,
}
LLAMA_8B_EAGLE3 = LLAMA_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
LLAMA_1B = LLAMA_8B | {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
TINY = LLAMA_8B | {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 2, "vocab_size": 512, "eos_token_id": 511, "max_position_embeddings": 2048}
QWEN3_4B = LLAMA_8B | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
QWEN3_30B_A3B = LLAMA_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
GEMMA3_27B = LLAMA_8B | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 62,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "head_dim": 128,
    "num_key_value_heads": 16,
    "vocab_size": 262208,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
}


def projections(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Of a Llama: the outputs and inputs of each, by its module."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = {f"self_attn.{name}_proj": (keys if name in "kv" else hidden, hidden) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    return {
        f"model.layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()
    }


def write_config(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_model(folder: Path, config: dict[str, Any]) -> Path:
    """All but the weights, which `load_format="dummy"` makes up."""
    write_config(folder, config)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in range(2, 5))
    words = ["".join(word) for word in itertools.islice(itertools.chain(*spellings), config["eos_token_id"] - 256)]
    vocabulary = {token: index for index, token in enumerate(letters + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def noise(*shape: int, scale: float = 0.01) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return (torch.randn(shape, device=device) * scale).bfloat16().cpu()


def write_weights(folder: Path, config: dict[str, Any]) -> None:
    table = (config["vocab_size"], config["hidden_size"])
    layers = range(config["num_hidden_layers"])
    norms = [f"layers.{i}.{place}_layernorm" for i in layers for place in ("input", "post_attention")]
    tensors = {f"{module}.weight": noise(*shape) for module, shape in projections(config).items()}
    tensors |= {f"model.{norm}.weight": 1 + noise(config["hidden_size"]) for norm in (*norms, "norm")}
    tensors |= {"model.embed_tokens.weight": noise(*table, scale=1), "lm_head.weight": noise(*table, scale=0.06)}
    save_file(tensors, folder / "model.safetensors")


def write_adapter(folder: Path, config: dict[str, Any], rank: int, scale: float = 0.01) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    tensors = {}
    for module, (outputs, inputs) in projections(config).items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = noise(rank, inputs, scale=scale)
        tensors[f"base_model.model.{module}.lora_B.weight"] = noise(outputs, rank, scale=scale)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


if __name__ == "__main__":
    torch.manual_seed(0)
    write_weights(write_model(Path(sys.argv[1]), LLAMA_8B), LLAMA_8B)
