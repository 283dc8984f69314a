"""Finds the family of a checkpoint."""

import re
from collections.abc import Callable
from importlib.metadata import entry_points

from rayllm.engine.models.architecture import Architecture
from rayllm.engine.models.config import Config
from rayllm.engine.models.families import alibi, gemma, glm, gpt, llama, llama_relatives, mixtral, neox, qwen
from rayllm.errors import SetupError

Family = Callable[[Config], Architecture]

ENTRY_POINT_GROUP = "rayllm.families"
SIZES = ("layers", "hidden_size", "vocab_size", "heads", "kv_heads", "head_size", "mlp_size")
FAMILIES: dict[str, Family] = {
    "AquilaForCausalLM": llama.llama,
    "BaichuanForCausalLM": llama_relatives.baichuan,
    "BloomForCausalLM": alibi.bloom,
    "ChatGLMModel": glm.chatglm,
    "Cohere2ForCausalLM": neox.cohere2,
    "CohereForCausalLM": neox.cohere,
    "DbrxForCausalLM": mixtral.dbrx,
    "DeciLMForCausalLM": llama_relatives.decilm,
    "FalconForCausalLM": alibi.falcon,
    "Gemma2ForCausalLM": gemma.gemma2,
    "Gemma3ForCausalLM": gemma.gemma3,
    "GemmaForCausalLM": gemma.gemma,
    "Glm4ForCausalLM": glm.glm4,
    "GlmForCausalLM": glm.glm,
    "GPT2LMHeadModel": gpt.gpt2,
    "GPTBigCodeForCausalLM": gpt.gpt_bigcode,
    "GPTJForCausalLM": gpt.gptj,
    "GPTNeoXForCausalLM": neox.gpt_neox,
    "GraniteForCausalLM": llama.granite,
    "InternLM2ForCausalLM": llama_relatives.internlm2,
    "InternLMForCausalLM": llama_relatives.internlm,
    "JAISLMHeadModel": gpt.jais,
    "LlamaForCausalLM": llama.llama,
    "MiniCPMForCausalLM": llama_relatives.minicpm,
    "MistralForCausalLM": llama.mistral,
    "MixtralForCausalLM": mixtral.mixtral,
    "MptForCausalLM": alibi.mpt,
    "OlmoForCausalLM": llama.olmo,
    "OPTForCausalLM": gpt.opt,
    "Phi3ForCausalLM": llama.phi3,
    "PhiForCausalLM": neox.phi,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen2MoeForCausalLM": mixtral.qwen2_moe,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": mixtral.qwen3_moe,
    "QWenLMHeadModel": qwen.qwen1,
    "RWForCausalLM": alibi.falcon,
    "StableLmForCausalLM": neox.stablelm,
    "Starcoder2ForCausalLM": llama.starcoder2,
    "YiForCausalLM": llama_relatives.yi,
}


def describe(config: Config) -> Architecture:
    try:
        model = find_family((config.get("architectures") or [config["model_type"]])[0])(config)
    except (TypeError, ArithmeticError, RuntimeError) as error:
        raise SetupError(f"config.json has a value of the wrong kind or size: {error}") from error
    for name in SIZES:
        if not (isinstance(size := getattr(model, name), int) and size > 0):
            raise SetupError(f"config.json makes the model's `{name}` {size!r}, which is no positive integer.")
    return model


def find_family(name: str) -> Family:
    for known, family in FAMILIES.items():
        if stem(known) == stem(name):
            return family
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    for plugin in plugins:
        if stem(plugin.name) == stem(name):
            return plugin.load()
    choices = ", ".join(sorted({*FAMILIES, *plugins.names}))
    raise SetupError(f"rayllm does not know the architecture {name}. It knows: {choices}.")


def stem(name: str) -> str:
    """What `GPTNeoXForCausalLM`, `GPTNeoXModel` and `gpt_neox` have in common."""
    return re.sub(r"(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model|_text)$|_", "", name).lower()
