"""The engine's settings: one model for YAML and Python."""

import logging
import os
import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from rayllm.compat import NEEDLESS, NEEDLESS_LOAD_FORMATS, RENAMED
from rayllm.errors import SetupError

logger = logging.getLogger("rayllm")

DEFAULT_MAX_NUM_SEQS = {"cuda": 1024, "cpu": 64}

MaybePath = Annotated[str, AfterValidator(os.path.expanduser)]  # no shell has expanded a `~` in YAML or Python


def read_count(value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. -1 and `auto` ask for the default."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        return round(float(match[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])
    return None if value in (-1, "-1", "auto") else value


TokenCount = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(read_count)]


def closest(name: str, known: Iterable[str]) -> str | None:
    """Only a likely typo: a hint at a setting that means something else does harm."""
    return next(iter(get_close_matches(name, list(known), n=1, cutoff=0.8)), None)


class Settings(BaseModel):
    """A group of settings in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Checks the values. The error gives the path of each bad key, and the likely fix."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise SetupError(" ".join(map(cls.explain, error.errors()))) from None

    @classmethod
    def explain(cls, error: ErrorDetails) -> str:
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])[1:]
        if error["type"] != "extra_forbidden":
            return f"{path or 'The settings'}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."
        *parents, key = (part for part in error["loc"] if isinstance(part, str))
        known = key_paths(cls)
        siblings = [place[-1] for place in known if place[:-1] == parents]
        if elsewhere := [".".join(place) for place in known if place[-1] == key]:
            return f"Unknown key {path}. It belongs at {' or '.join(elsewhere)}."
        if key in RENAMED:
            return f"Unknown key {path}. In rayllm that is {RENAMED[key]}."
        if near := closest(key, siblings):
            return f"Unknown key {path}. Did you mean {near}?"
        return f"Unknown key {path}. The keys there are {', '.join(siblings)}."


def key_paths(annotation: Any) -> list[list[str]]:
    """The path to every key of a group of settings, or of the groups in a list or a union."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [path for inner in get_args(annotation) for path in key_paths(inner)]
    fields = annotation.model_fields.items()
    return [[name, *path] for name, field in fields for path in ([], *key_paths(field.annotation))]


class TensorizerSettings(Settings):
    """Where tensorizer's file is."""

    tensorizer_uri: MaybePath | None = None
    """A file, or `s3://bucket/key`. Default: `model.tensors` in the model's folder."""
    encryption_keyfile: MaybePath | None = None
    """The file that holds the key of encrypted weights."""
    s3_endpoint: str | None = None
    """Default: `AWS_ENDPOINT_URL`, or AWS. The credentials come from AWS's usual variables."""


class GenerationOverrides(Settings):
    """The defaults of requests that do not set these, in place of the model's."""

    temperature: float | None = Field(None, ge=0)
    """0 is greedy."""
    top_k: int | None = Field(None, ge=-1)
    """0 keeps all tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """1 keeps all tokens."""
    min_p: float | None = Field(None, ge=0, le=1)
    """0 keeps all tokens."""
    repetition_penalty: float | None = Field(None, gt=0)
    """1 is none."""
    max_new_tokens: int | None = Field(None, ge=1)
    """Not a default but a cap on every reply."""


class MediaLimits(Settings):
    """For each prompt, with all its turns."""

    image: int = Field(32, ge=0)
    """0 is `language_model_only`."""
    video: int = Field(0, ge=0)
    """Ignored. No video is served."""
    audio: int = Field(0, ge=0)
    """Ignored. No audio is served."""


class SpeculativeConfig(Settings):
    """Speculative decoding, as vLLM spells it. It sets `speculative_model` and its neighbours."""

    method: Literal["eagle3", "mtp", "ngram", "draft_model"] = "draft_model"
    """Where drafts come from."""
    model: str | None = None
    """The EAGLE-3 head, or the draft model."""
    num_speculative_tokens: int | None = Field(None, ge=1, le=32)
    """The limit on drafts that one step checks for a sequence. Default: 4."""
    max_model_len: int | None = Field(None, ge=2)
    """A longer sequence gets no drafts. Default: the context of a draft model, and else no limit."""
    prompt_lookup_min: int | None = Field(None, ge=1)
    """The shortest n-gram that `ngram` looks for. Default: 1."""
    prompt_lookup_max: int | None = Field(None, ge=1, le=64)
    """The longest. Default: 4, or `prompt_lookup_min` if that is more."""
    draft_tensor_parallel_size: int | None = None
    """Ignored. A head is split as the model is, and a draft model runs whole on one rank."""

    @field_validator("method", mode="before")
    @classmethod
    def read_any_family_as_mtp(cls, method: Any) -> Any:
        """Model cards give vLLM's older names, such as `qwen3_next_mtp`."""
        return "mtp" if str(method).endswith("_mtp") else method

    @model_validator(mode="after")
    def check_model(self) -> Self:
        if self.method == "ngram" and self.model not in (None, "ngram", "[ngram]"):
            raise ValueError("the method ngram takes no `model`")
        if self.method == "mtp" and self.model:
            raise ValueError("the method mtp takes no `model`: its layer is in the served checkpoint")
        if self.method == "eagle3" and not self.model:
            raise ValueError("give the EAGLE-3 head as `model`")
        if self.method == "draft_model" and not self.model:
            raise ValueError("give a draft `model`, or `method: ngram`")
        return self

    def as_engine_keys(self) -> dict[str, Any]:
        keys = {
            "speculative_model": self.model or self.method,
            "num_speculative_tokens": self.num_speculative_tokens,
            "speculative_max_model_len": self.max_model_len,
            "ngram_prompt_lookup_min": self.prompt_lookup_min,
            "ngram_prompt_lookup_max": self.prompt_lookup_max
            or (self.prompt_lookup_min and max(self.prompt_lookup_min, 4)),
        }
        return {key: value for key, value in keys.items() if value is not None}


class EngineConfig(Settings):
    """The keys under `engine` in YAML, the keywords of `LLM`, and the flags of `rayllm serve`."""

    tokenizer: str | None = None
    """Hub name, folder or URI of the tokenizer. Default: the model's."""
    revision: str | None = None
    """Branch, tag or commit of the model on the hub."""
    tokenizer_revision: str | None = None
    """The same for the tokenizer. Default: `revision`."""
    download_dir: str | None = None
    """Where downloads go. Default: the hub's cache."""
    hf_token: SecretStr | None = None
    """For a gated or private model, in Python. A server takes `HF_TOKEN`, since Ray logs its config."""
    load_format: Literal["auto", "safetensors", "pt", "tensorizer", "dummy"] = "auto"
    """How to read the weights. `dummy` makes random ones."""
    model_loader_extra_config: TensorizerSettings = TensorizerSettings()
    """For `load_format: tensorizer`."""
    hf_overrides: dict[str, Any] = Field(default_factory=dict)
    """Keys that replace those of the model's config.json, such as `rope_parameters` to turn on YaRN."""
    generation_config: str = "auto"
    """Whose generation_config.json gives the sampling defaults: `auto` is the model's, `vllm` none; or a folder."""
    override_generation_config: GenerationOverrides = GenerationOverrides.parse({})
    """Sampling defaults that win over that file's."""
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    """`auto` is the checkpoint's half type on a GPU, and float32 on a CPU."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` takes a GPU if there is one."""
    seed: int | None = None
    """Seeds the seeds that requests without one are given. Each ingress has its own sequence."""
    max_model_len: TokenCount = None
    """The limit on prompt and reply together, in tokens, such as 4096 or `32k`. Default: the model's context."""
    max_num_seqs: int | None = Field(None, ge=1)
    """The limit on sequences that run at once. Default: 1,024 on a GPU and 64 on a CPU."""
    max_num_batched_tokens: TokenCount = None
    """The limit on tokens in one step. Default: on a GPU, 2,048 in a server and 8,192 in Python; on a CPU, 512."""
    block_size: int = Field(16, ge=1)
    """Positions in a cache block. The CUDA kernels take 8, 16, 32, 64 or 128."""
    gpu_memory_utilization: float = Field(0.92, gt=0, le=1)
    """The share of the GPU's memory that the engine may take, all told."""
    num_gpu_blocks_override: int | None = Field(None, ge=1)
    """The number of cache blocks, on a CPU too. Default: as many as fit."""
    swap_space: float = Field(0, ge=0)
    """GiB of host memory that keep blocks which leave the device's cache."""
    enable_prefix_caching: bool = True
    """Whether requests share the blocks of a common prefix."""
    enforce_eager: bool = False
    """Whether to do without CUDA graphs."""
    enable_sleep_mode: bool = False
    """Whether to pin host memory for the weights at the start. If not, the first sleep of level 1 does, and is slow."""
    max_logprobs: int = Field(20, ge=-1)
    """The limit on alternatives that a request may ask for at each position. -1 allows the whole vocabulary."""
    skip_tokenizer_init: bool = False
    """Whether to load no tokenizer, and serve token ids alone."""
    chat_template: MaybePath | None = None
    """A Jinja chat template, or the path of a file that holds one. Default: the tokenizer's."""
    default_chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`. A request's own win."""
    language_model_only: bool = False
    """Whether to leave out a multimodal checkpoint's vision tower, and refuse images."""
    limit_mm_per_prompt: MediaLimits = MediaLimits.parse({})
    """How many images a prompt may have."""
    allowed_media_domains: list[str] = Field(default_factory=list)
    """Hosts from which images are downloaded even if their address is not public."""
    disable_log_stats: bool = False
    """Whether a server's replicas leave out their periodic line on throughput."""

    tensor_parallel_size: int = Field(1, ge=1)
    """The ranks that split each layer. They run on one node."""
    pipeline_parallel_size: int = Field(1, ge=1)
    """The stages that split the layers between them. They may run on different nodes."""
    disable_custom_all_reduce: bool = False
    """Whether the ranks sum small steps over NCCL too, and not over peer memory. The bits are the same."""
    max_parallel_loading_workers: int | None = Field(None, ge=1)
    """The limit on ranks that read weights at once. Default: all."""
    step_timeout_s: float = Field(120, ge=2)
    """Worker actors that take this long to connect, or to end a step, are taken to hang. A server replaces them."""
    startup_timeout_s: float = Field(600, ge=2)
    """The same for a start that makes no progress. A download that goes on is never cut."""

    quantization: str | None = None
    """`fp8` converts an ordinary checkpoint as it loads. A quantized checkpoint needs no setting."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    """`auto` is `dtype`. `fp8` holds twice the tokens."""
    quantization_param_path: MaybePath | None = None
    """A `kv_cache_scales.json` for the FP8 cache. Default: the checkpoint's scales, or a bound from the weights."""

    speculative_config: SpeculativeConfig | None = None
    """The next five as one mapping."""
    speculative_model: str | None = None
    """Where drafts come from: `ngram` for the prompt, `mtp`, or a smaller model with the same tokenizer."""
    num_speculative_tokens: int = Field(4, ge=1, le=32)
    """The limit on drafts that one step checks for a sequence."""
    speculative_max_model_len: int | None = Field(None, ge=2)
    """A longer sequence gets no drafts. Default: the context of a draft model, and else no limit."""
    ngram_prompt_lookup_min: int = Field(1, ge=1)
    """The shortest ending that `ngram` looks for in the earlier text."""
    ngram_prompt_lookup_max: int = Field(4, ge=1, le=64)
    """The longest."""

    enable_lora: bool = False
    """Whether requests may name an adapter."""
    enable_expert_lora: bool = False
    """Whether adapters may change experts and their routers. Each of `max_loras` then has room for every expert."""
    max_loras: int = Field(8, ge=1, le=256)
    """Adapters on the device at once. More wait in host memory."""
    max_cpu_loras: int = Field(32, ge=0)
    """Adapters that host memory keeps, beyond those in use."""
    max_lora_rank: int = Field(16, ge=1, le=512)
    """The greatest rank of an adapter."""

    @model_validator(mode="before")
    @classmethod
    def drop_needless(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        kept = dict(values)
        for key in (key for key in values if key in NEEDLESS and key not in cls.model_fields):
            if values[key] is not None and not NEEDLESS[key].is_harmless(values[key]):
                raise ValueError(f"{key} is refused: {NEEDLESS[key].refusal}")
            logger.warning("%s is ignored: %s.", key, NEEDLESS[key].reason)
            del kept[key]
        if kept.get("load_format") in NEEDLESS_LOAD_FORMATS:
            logger.warning("load_format %s is ignored: transformers' files are read.", kept.pop("load_format"))
        return kept

    @field_validator("dtype", mode="before")
    @classmethod
    def name_torch_dtype(cls, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    @field_validator("hf_token", mode="before")
    @classmethod
    def read_true_as_the_saved_token(cls, token: Any) -> Any:
        return None if token is True else token

    @model_validator(mode="after")
    def check_combinations(self) -> Self:
        for key, value in self.speculative_config.as_engine_keys().items() if self.speculative_config else ():
            if key in self.model_fields_set and getattr(self, key) != value:
                raise ValueError(f"{key} contradicts speculative_config. Set only one")
            self.__dict__[key] = value
        if self.max_model_len == 1:
            raise ValueError("max_model_len must be at least 2")
        if self.ngram_prompt_lookup_min > self.ngram_prompt_lookup_max:
            raise ValueError("ngram_prompt_lookup_min must be at most ngram_prompt_lookup_max")
        if self.quantization_param_path and self.kv_cache_dtype == "auto":
            raise ValueError("quantization_param_path holds the scales of an FP8 cache: set kv_cache_dtype to fp8")
        return self

    @property
    def draft_head(self) -> Literal["eagle3", "mtp"] | None:
        """The method, if it drafts from the model's hidden states."""
        if self.speculative_config and self.speculative_config.method == "eagle3":
            return "eagle3"
        return "mtp" if self.speculative_model == "mtp" else None

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def for_other_weights(self) -> Self:
        """Without the settings that say where the first weights were."""
        reset = {"revision": None, "load_format": "auto", "model_loader_extra_config": TensorizerSettings()}
        return self.model_copy(update=reset)
