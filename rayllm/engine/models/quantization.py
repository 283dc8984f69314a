"""Reads a checkpoint's quantization settings, and gives the reader of its projections."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.files import read_json
from rayllm.engine.models.config import Config
from rayllm.engine.weights.inventory import Inventory
from rayllm.engine.weights.quantized import codebooks, fp4, fp8, integer_layouts
from rayllm.engine.weights.quantized.integer_layouts import Module
from rayllm.engine.weights.weight import LazyWeight
from rayllm.errors import SetupError

Shape = tuple[int, int]
Reader = Callable[[Inventory, str, Shape], LazyWeight | None]  # None for a module that is not quantized
ALIASES = {"gptq_marlin": "gptq", "marlin": "gptq", "awq_marlin": "awq", "modelopt_fp4": "modelopt"}
SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
MODEL_PREFIX = re.compile(r"^((model|language_model|backbone)\.)+")


@dataclass(frozen=True)
class Quantization:
    read: Reader = lambda inventory, name, shape: None
    converts: bool = False  # whether ordinary weights become FP8 as they load
    method: str | None = None
    bits: float = 16  # about, of a quantized weight with its scales
    skipped: Sequence[str] = ()  # patterns of the modules that are not quantized

    def skips(self, name: str) -> bool:
        """For made-up weights. Of real ones, the tensors tell."""
        if self.method == "mxfp4":
            return True
        patterns = (MODEL_PREFIX.sub("", pattern) for pattern in self.skipped)
        return any(
            re.match(pattern[3:], f"model.{name}") if pattern.startswith("re:") else is_within(name, pattern)
            for pattern in patterns
        )

    def read_stack(
        self, inventory: Inventory, name: str, count: int, shape: Shape, transposed: bool
    ) -> Sequence[LazyWeight] | None:
        """The experts that one tensor holds; None if it is not quantized."""
        if self.method == "mxfp4" and inventory.offers(f"{name}_blocks"):
            return fp4.stacked_mxfp4(inventory, name, count, shape)
        return fp8.stacked_fp8(inventory, name, count, shape, transposed) if f"{name}_scale_inv" in inventory else None


def is_within(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*") if "*" in pattern else f".{pattern}." in f".{name}."


def find_quantization(checkpoint: Checkpoint, settings: EngineConfig) -> Quantization:
    config, asked = find_settings(checkpoint), settings.quantization
    if config is None:
        if asked not in (None, "fp8"):
            raise SetupError(f"quantization is {asked!r}, but {checkpoint.name} is not quantized. Only `fp8` converts.")
        return Quantization(converts=asked == "fp8")
    method = str(config["quant_method"]).lower()
    if asked and ALIASES.get(asked, asked) != ALIASES.get(method, method):
        raise SetupError(f"quantization is {asked!r}, but {checkpoint.name} is {method!r}. Leave the setting out.")
    config.require(lm_head=False)
    reader = Config({"quant_method": method}, 0, config.path).choose("quant_method", METHODS, None)(config)
    skipped = [pattern for key in SKIP_LISTS for pattern in config.get(key, ())]
    return Quantization(reader, method=method, bits=bits_per_weight(method, config), skipped=skipped)


def bits_per_weight(method: str, config: Config) -> float:
    if method == "modelopt":
        return 4.5 if config["quant_algo"] == "NVFP4" else 8
    weights = next((group["weights"] for group in config.get("config_groups", {}).values()), config.values)
    bits = {"fp8": 8, "fbgemm_fp8": 8, "aqlm": 2}.get(method) or weights.get("num_bits") or weights.get("bits") or 4
    # In memory, a group of 32 to 127 has a word of its own for every 32, and any other one for every 128.
    is_small_group = 0 < (weights.get("group_size") or 0) < 128
    return (4 if bits == 3 else bits) + (
        0.5 if weights.get("type") == "float" and bits == 4 else 1 if is_small_group else 0.25
    )


def find_settings(checkpoint: Checkpoint) -> Config | None:
    """Older checkpoints keep them in a file of their own, which does not name the method."""
    values = checkpoint.config.get("quantization_config") or checkpoint.config.get("compression_config")
    for name in "quantize_config.json", "quant_config.json":
        if not values and (checkpoint.folder / name).exists():
            own = read_json(checkpoint.folder / name)
            values = {"quant_method": "squeezellm" if "wbits" in own else "awq" if "w_bit" in own else "gptq", **own}
    if not values and (checkpoint.folder / "hf_quant_config.json").exists():
        values = {"quant_method": "modelopt", **read_json(checkpoint.folder / "hf_quant_config.json")}
    if values and values.get("quant_method") == "modelopt":
        values = values | values.get("quantization", {})
    return Config(values, 0, "quantization_config.") if values else None


def gptq(config: Config) -> Reader:
    config.require(pack_dtype="int32")
    config = config.with_defaults(checkpoint_format=config.get("format"))
    layout = config.choose("checkpoint_format", {name: name for name in ("gptq", "gptq_v2", "marlin")}, "gptq")
    is_marlin = layout == "marlin" or config.get("is_marlin_format") or config["quant_method"] == "marlin"
    config.choose("bits", dict.fromkeys([4] if is_marlin else [2, 3, 4, 8]), 4)

    def read(inventory: Inventory, name: str, shape: Shape) -> LazyWeight | None:
        if not inventory.offers(f"{name}.B" if is_marlin else f"{name}.qweight"):
            return None
        rules = config.get("dynamic", {}).items()
        own: dict[str, int] = next(
            (to for rule, to in rules if re.match(rule.removeprefix("+:"), inventory.stored_name(name))), {}
        )
        bits = own.get("bits", config.get("bits", 4))
        group_size = own.get("group_size", config.get("group_size", -1))
        module = Module(inventory, name, shape, bits, group_size)
        return integer_layouts.marlin(module) if is_marlin else integer_layouts.gptq(module, int(layout == "gptq"))

    return read


def awq(config: Config) -> Reader:
    config = config.with_defaults(bits=config.get("w_bit"), group_size=config.get("q_group_size"))
    config.require(bits=4, zero_point=True)
    if str(config.get("version", config.get("format", "gemm"))).lower() != "gemm":
        raise config.refusal("version" if config.get("version") else "format", "It implements: gemm.")

    def read(inventory: Inventory, name: str, shape: Shape) -> LazyWeight | None:
        module = Module(inventory, name, shape, 4, config["group_size"])
        return integer_layouts.awq(module) if inventory.offers(f"{name}.qweight") else None

    return read


def fp8_checkpoint(config: Config) -> Reader:
    activations = config.choose("activation_scheme", {"static": "static", "dynamic": "dynamic"}, "dynamic")
    config.require(weight_block_size=[128, 128])
    config.choose("fmt", dict.fromkeys(["e4m3", "float8_e4m3fn"]), "e4m3")

    def read(inventory: Inventory, name: str, shape: Shape) -> LazyWeight | None:
        if not (inventory.offers(f"{name}.weight_scale") or f"{name}.weight_scale_inv" in inventory):
            return None
        return fp8.stored_fp8(inventory, name, shape, bool(config.get("weight_block_size")), activations)

    return read


def fbgemm_fp8(config: Config) -> Reader:
    """Its bound on the activations' scale guards against outliers. Not quantizing them at all does too."""
    return lambda inventory, name, shape: (
        fp8.stored_fp8(inventory, name, shape, False, None) if inventory.offers(f"{name}.weight_scale") else None
    )


def modelopt(config: Config) -> Reader:
    if config.choose("quant_algo", {"FP8": True, "NVFP4": False}, None):
        return fp8_checkpoint(Config({"activation_scheme": "static"}, 0))
    config.require(group_size=fp4.NV_GROUP)
    return lambda inventory, name, shape: (
        fp4.stored_nvfp4(inventory, name, shape, compressed=False) if inventory.offers(f"{name}.weight_scale") else None
    )


def compressed_tensors(config: Config) -> Reader:
    for key in "sparsity_config", "transform_config":
        if config.get(key) and config.section(key).get("format") != "dense":
            raise config.refusal(key)
    groups = [config.section("config_groups").section(name) for name in config.get("config_groups", {})]

    def read(inventory: Inventory, name: str, shape: Shape) -> LazyWeight | None:
        if not inventory.offers(f"{name}.weight_scale"):
            return None
        named = [group for group in groups if any(is_target(t, inventory.stored_name(name)) for t in group["targets"])]
        if not (matching := named + [group for group in groups if "Linear" in group["targets"]]):
            raise SetupError(f"{name} is quantized, but no `targets` in config_groups name it.")
        return compressed_module(matching[0].with_defaults(format=config.get("format")), inventory, name, shape)

    return read


def is_target(target: str, name: str) -> bool:
    return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name


def compressed_module(group: Config, inventory: Inventory, name: str, shape: Shape) -> LazyWeight:
    weights = group.section("weights")
    activations = group.section("input_activations")
    is_float = weights.choose("type", {"int": False, "float": True}, "int")
    if is_float and weights.get("num_bits") == 4:
        is_mx = weights.choose("group_size", {fp4.MX_GROUP: True, fp4.NV_GROUP: False}, None)
        return fp4.stored_mxfp4(inventory, name, shape) if is_mx else fp4.stored_nvfp4(inventory, name, shape, True)
    if is_float:
        weights.require(num_bits=8, symmetric=True, block_structure=[128, 128])
        blocked = weights.choose("strategy", {"tensor": False, "channel": False, "block": True}, "tensor")
        scheme = ("dynamic" if activations.get("dynamic") else "static") if activations.values else None
        return fp8.stored_fp8(inventory, name, shape, blocked, scheme)
    strategy = weights.choose("strategy", {name: name for name in ("tensor", "channel", "group")}, "tensor")
    bits = weights.choose("num_bits", {4: 4, 8: 8}, 8)
    module = Module(inventory, name, shape, bits, weights["group_size"] if strategy == "group" else -1)
    formats = {"pack-quantized": True, "int-quantized": False, "naive-quantized": False}
    if group.choose("format", formats, "pack-quantized" if module.has("weight_packed") else "int-quantized"):
        return integer_layouts.compressed(module, weights.get("symmetric", True))
    weights.require(num_bits=8, symmetric=True)
    return integer_layouts.signed_bytes(module, per_tensor=strategy == "tensor")


def squeezellm(config: Config) -> Reader:
    bits = config.choose("wbits", {3: 3, 4: 4}, 4)
    return lambda inventory, name, shape: (
        codebooks.squeezellm(inventory, name, shape, bits) if inventory.offers(f"{name}.qweight") else None
    )


def aqlm(config: Config) -> Reader:
    books = config.choose("num_codebooks", {1: 1, 2: 2}, 1)
    config.require(in_group_size=8, out_group_size=1, nbits_per_codebook=16 // books)
    return lambda inventory, name, shape: (
        codebooks.aqlm(inventory, name, shape, books) if inventory.offers(f"{name}.codes") else None
    )


METHODS: dict[str, Callable[[Config], Reader]] = {
    "gptq": gptq,
    "marlin": gptq,
    "awq": awq,
    "fp8": fp8_checkpoint,
    "fbgemm_fp8": fbgemm_fp8,
    "modelopt": modelopt,
    "mxfp4": lambda config: Quantization.read,  # only stacked experts
    "compressed-tensors": compressed_tensors,
    "squeezellm": squeezellm,
    "aqlm": aqlm,
}
