"""Reads an adapter as PEFT saves it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rayllm.engine.checkpoint import checked
from rayllm.engine.files import read_json
from rayllm.errors import SetupError

TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# Each is refused unless it is false or empty.
OPTIONS = (
    *("use_dora", "lora_bias", "modules_to_save", "layer_replication"),
    *("trainable_token_indices", "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config"),
)
ALTERS_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")


@dataclass(frozen=True)
class PeftModule:
    """A module's change is scale * b @ a."""

    path: str
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    config: dict[str, Any]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.b), self.a.shape[1]

    @property
    def rank(self) -> int:
        """The tensors tell it, so `rank_pattern` is not needed."""
        return len(self.a)

    @property
    def scale(self) -> float:
        patterns = (self.config.get("alpha_pattern") or {}).items()
        alphas = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", self.path)]
        alpha = checked([*alphas, self.config.get("lora_alpha", 8)][0], "lora_alpha", int | float, least=0)
        return alpha / self.rank ** (0.5 if self.config.get("use_rslora") else 1)


def read_peft(folder: Path) -> dict[str, PeftModule]:
    """By the path of the module."""
    config = read_json(folder / "adapter_config.json")
    check_options(config)
    try:
        tensors = load_file(folder / "adapter_model.safetensors")
    except SafetensorError as error:
        raise SetupError(f"Its adapter_model.safetensors is truncated or damaged ({error}).") from None
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if match := TENSOR.fullmatch(name):
            halves.setdefault(match[1], {})[match[2]] = tensor
        elif not name.endswith((".base_layer.weight", ".base_layer.bias")):  # PEFT's copy of the base's
            raise SetupError(f"It holds {name}, which is no LoRA matrix.")
    if not halves:
        raise SetupError("It holds no LoRA matrix.")
    return {path: pair_up(path, pair, config) for path, pair in halves.items()}


def check_options(config: dict[str, Any]) -> None:
    refused = [key for key in OPTIONS if config.get(key)]
    refused += [key for key, plain in (("peft_type", "LORA"), ("bias", "none")) if (config.get(key) or plain) != plain]
    if ALTERS_BASE.match(str(config.get("init_lora_weights")).lower()):
        refused.append("init_lora_weights")
    if refused:
        raise SetupError(f"It sets `{refused[0]}` to {config[refused[0]]!r}, which rayllm does not implement.")


def pair_up(path: str, pair: dict[str, Tensor], config: dict[str, Any]) -> PeftModule:
    a, b = pair.get("A"), pair.get("B")
    if a is None or b is None or a.dim() != 2 or b.shape[1:] != a.shape[:1]:
        raise SetupError(f"Its lora_A and lora_B for {path} do not make a pair.")
    return PeftModule(path, a, b, config)
