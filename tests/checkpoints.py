"""Makes tiny random checkpoints, with a tiny tokenizer, without the network."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, TokenizersBackend

SPECIAL_TOKENS = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]
BOS, EOS = 256, 257  # after one token for each byte
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Within the kernels' limits, at one rank and at two.
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
LLAMA_SIZES = {"intermediate_size": 192, "num_key_value_heads": 2}


def make_checkpoint(folder: Path, model_type: str = "llama", seed: int = 0, **settings) -> Path:
    """Writes a model and the tokenizer. `settings` are keys of its config, and override the tiny sizes."""
    sizes = LLAMA_SIZES if model_type == "llama" else {}
    make_model(model_type, seed, **sizes | settings).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def edit_config(folder: Path, drop=(), file="config.json", **changes) -> None:
    config = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({key: value for key, value in config.items() if key not in drop}))


def make_model(model_type: str, seed: int = 0, attention: str = "eager", **settings):
    """A model of transformers in float32. Norms and biases are random too, so that losing one shows."""
    if "text_config" in settings:
        config = AutoConfig.for_model(model_type, **settings | {"text_config": SIZES | settings["text_config"]})
    else:
        config = AutoConfig.for_model(model_type, **SIZES | settings)
    kind = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation=attention, dtype=torch.float32).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    learned = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(("correction_bias", "scalar"))]
    for name, parameter in (*model.named_parameters(), *learned):
        noise = torch.randn(parameter.shape, generator=generator)
        if "conv1d.weight" in name:
            parameter.copy_(noise * 0.5)
        elif parameter.dim() > 1 and not name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.copy_(noise * config.get_text_config().hidden_size ** -0.5)
        else:  # with such an A_log, a recurrent state lasts for some chunks
            parameter.copy_(noise * 0.2 + name.endswith(("weight", "scale", "scalar")) - 3 * name.endswith("A_log"))
        if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter *= len(parameter) ** -0.5  # it has no other scale of the scores
    return model.eval()


def make_tokenizer() -> TokenizersBackend:
    """One token for each byte, and the special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return TokenizersBackend(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE)
