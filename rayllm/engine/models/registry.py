"""Finds the family of a checkpoint."""

import re
from collections.abc import Callable
from importlib.metadata import entry_points

from rayllm.engine.models.architecture import Architecture
from rayllm.engine.models.config import Config
from rayllm.engine.models.families import gpt, llama, neox
from rayllm.errors import SetupError

ENTRY_POINT_GROUP = "rayllm.families"
FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "GPT2LMHeadModel": gpt.gpt2,
    "GPTNeoXForCausalLM": neox.gpt_neox,
    "LlamaForCausalLM": llama.llama,
}


def describe(config: Config) -> Architecture:
    config.require(quantization_config=None)
    name = (config.get("architectures") or [config["model_type"]])[0]
    for known, family in FAMILIES.items():
        if stem(known) == stem(name):
            return family(config)
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    for plugin in plugins:
        if stem(plugin.name) == stem(name):
            return plugin.load()(config)
    choices = ", ".join(sorted({*FAMILIES, *plugins.names}))
    raise SetupError(f"rayllm does not know the architecture {name}. It knows: {choices}.")


def stem(name: str) -> str:
    """What `GPTNeoXForCausalLM`, `GPTNeoXModel` and `gpt_neox` have in common."""
    return re.sub(r"(ForCausalLM|LMHeadModel|Model)$|_", "", name).lower()
