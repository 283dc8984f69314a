"""What vLLM and Ray Serve LLM call things: the settings that are needless here, and those that have another name."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Needless(NamedTuple):
    reason: str
    takes_value: bool
    is_harmless: Callable[[Any], bool] = lambda value: True
    refusal: str = ""  # of any other value: the cause, and what to do instead


def needless(reason: str, switches: str = "", options: str = "") -> dict[str, Needless]:
    return {name: Needless(reason, name in options.split()) for name in f"{switches} {options}".split()}


def one_of(*harmless: Any) -> Callable[[Any], bool]:
    return lambda value: value in harmless


def is_only_for_video(kwargs: Any) -> bool:
    return isinstance(kwargs, dict) and kwargs.keys() <= {"fps", "num_frames"}


def asks_only_for_a_backend(config: Any) -> bool:
    """Its other keys are switches that are off by default."""
    harmless = {"backend", "disable_fallback", "reasoning_parser", "reasoning_parser_plugin"}
    return isinstance(config, dict) and not any(config[key] for key in config.keys() - harmless)


TASK_IS_KNOWN = "the checkpoint's own files say whether it generates, embeds, classifies or scores"

# Each is accepted with a notice. Only settings, or values of them, that cannot change a reply belong here.
NEEDLESS = {
    **needless("no code from a checkpoint ever runs", "trust_remote_code", "code_revision model_impl"),
    **needless("the checkpoint's own files tell this", "", "tokenizer_mode config_format"),
    **needless("this is always on", "enable_chunked_prefill async_scheduling enable_prompt_tokens_details"),
    **needless("requests are always ordered by priority, then by arrival", "", "scheduling_policy"),
    **needless("Ray is used when there are several ranks", "worker_use_ray", "distributed_executor_backend"),
    **needless("tensor_parallel_size splits the experts too", "enable_expert_parallel", "all2all_backend"),
    **needless(
        "tool calls and reasoning are read as the chat template writes them",
        "enable_auto_tool_choice enable_reasoning",
        "tool_call_parser reasoning_parser tool_parser_plugin reasoning_parser_plugin chat_template_content_format",
    ),
    **needless(
        "nothing compiles at run time, and the engine sizes its CUDA graphs",
        "",
        "compilation_config optimization_level max_cudagraph_capture_size max_seq_len_to_capture",
    ),
    **needless(
        "the engine chooses its kernels",
        "disable_cascade_attn",
        "attention_backend moe_backend guided_decoding_backend mamba_cache_mode",
    ),
    **needless(
        "each rank has the whole vision tower, and an encoder cache of 1 GiB",
        "",
        "mm_encoder_tp_mode mm_processor_cache_gb mm_processor_cache_type",
    ),
    **needless("Ray Serve runs the HTTP server", "", "api_server_count stream_interval uvicorn_log_level"),
    **needless(
        "each request gets one line in the log, and `log_prompts` adds its prompt",
        "disable_log_requests enable_log_requests disable_uvicorn_access_log",
    ),
    "runner": Needless(
        TASK_IS_KNOWN,
        True,
        one_of("auto", "generate", "pooling"),
        "it must be auto, generate or pooling. A draft model goes in speculative_config",
    ),
    "task": Needless(
        TASK_IS_KNOWN,
        True,
        one_of("auto", "generate", "embed", "embedding", "classify", "score"),
        "it must be auto, generate, embed, classify or score, since no other task is served",
    ),
    "cpu_offload_gb": Needless(
        "0 offloads nothing",
        True,
        one_of(0, "0", "0.0"),
        "weights are never offloaded. To fit the model, set quantization to fp8, or raise tensor_parallel_size",
    ),
    "structured_outputs_config": Needless(
        "llguidance enforces every grammar, and reasoning is read as the chat template writes it",
        True,
        asks_only_for_a_backend,
        "only its backend and reasoning parser can be ignored, and the rest would change replies. In the request, "
        "set additionalProperties in the schema, fix whitespace with a regex or a grammar, or turn reasoning off",
    ),
    "mm_processor_kwargs": Needless(
        "it sets nothing for images, and no video is served",
        True,
        is_only_for_video,
        "images are prepared as the checkpoint's files say. Scale them down before sending them, or serve a copy of "
        "the checkpoint with these keys in its image processor's config",
    ),
}
# vLLM's faster readers of the same files.
NEEDLESS_LOAD_FORMATS = ("hf", "mistral", "fastsafetensors", "runai_streamer")

RENAMED = {
    # Ray Serve LLM
    "llm_configs": "`models`",
    "model_loading_config": "`model` (model_source), `name` (model_id) and `engine.tokenizer` (tokenizer_source)",
    "model_id": "the model's `name`",
    "model_source": "`model`",
    "tokenizer_source": "`engine.tokenizer`",
    "engine_kwargs": "`engine`",
    "deployment_config": "`autoscaling` (autoscaling_config), with `max_ongoing_requests` and its like beside it",
    "autoscaling_config": "`autoscaling`",
    "num_replicas": "`autoscaling`, with min_replicas and max_replicas",
    "placement_group_config": "`resources`, for each rank",
    "lora_config": "`adapters_dir` (dynamic_lora_loading_path) or `adapters`, with `engine.max_loras`",
    # vLLM
    "served_model_name": "the model's `name`",
    "data_parallel_size": "replicas: `autoscaling` in a config, or `rayllm batch --replicas`",
    "lora_modules": "`adapters`",
    "rope_scaling": "`hf_overrides`, with rope_scaling inside it",
    "rope_theta": "`hf_overrides`, with rope_theta inside it",
}
