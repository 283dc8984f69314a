"""What vLLM and Ray Serve LLM call things: the settings that are needless here, and those that have another name."""

from typing import NamedTuple


class Needless(NamedTuple):
    reason: str
    takes_value: bool


def needless(reason: str, switches: str = "", options: str = "") -> dict[str, Needless]:
    return {name: Needless(reason, name in options.split()) for name in f"{switches} {options}".split()}


# Each is accepted with a notice. Only settings that cannot change a reply belong here.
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
