"""The engine's settings: one model for YAML and Python."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """A group of settings in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class EngineConfig(Settings):
    """The keywords of `LLM`, which are also the keys under `engine` in YAML."""

    tokenizer: str | None = None
    """Hub name or folder of the tokenizer. Default: the model's."""
    revision: str | None = None
    """Branch, tag or commit of the model on the hub."""
    tokenizer_revision: str | None = None
    """The same for the tokenizer. Default: `revision`."""
    download_dir: str | None = None
    """Where downloads go. Default: the hub's cache."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """How to read the weights. `dummy` draws random ones."""
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    """`auto` is the checkpoint's half type on a GPU, and float32 on a CPU."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` takes a GPU if there is one."""
    seed: int | None = None
    """Seeds the seeds that requests without one are given."""
    max_model_len: int | None = Field(None, ge=2)
    """Most tokens in a sequence, prompt and reply together. Default: the model's context."""
    max_num_seqs: int | None = Field(None, ge=1)
    """Most sequences that run at once. Default: 1,024 on a GPU and 64 on a CPU."""
    max_num_batched_tokens: int | None = Field(None, ge=1)
    """Most positions in one step. Default: 8,192 on a GPU and 512 on a CPU."""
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
