"""`rayllm check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from rayllm.cli.config_file import read_config
from rayllm.errors import SetupError

if TYPE_CHECKING:
    from rayllm.deployments.settings import ModelSettings

GIB = 2**30


def check(
    file: Annotated[Path, Argument(help="A Ray Serve YAML file.")],
    gpu_memory: Annotated[
        float | None, Option(help="GiB in each GPU. Default: by `accelerator_type`, or else 80.", min=1)
    ] = None,
) -> None:
    """Validate a config file and estimate what its models need. Starts nothing, and fetches no weights."""
    from rayllm.deployments.serve_config import check_config

    console = Console(soft_wrap=True, markup=False, highlight=False)
    problems = []
    applications = check_config(read_config(file)).values()
    for model in (model for application in applications for model in application.models):
        console.print(f"{model.served_name} (deployment {model.deployment_name})", style="bold")
        try:
            console.print(*(f"  {line}" for line in estimate(model, gpu_memory or memory_of(model))), sep="\n")
        except SetupError as error:
            problems.append(f"{model.served_name}: {error}")
    if problems:
        raise SetupError("\n".join(problems))
    console.print("The config is valid.", style="green")


def memory_of(model: "ModelSettings") -> float:
    from rayllm.deployments.settings import GPU_MEMORY_GIB

    kind = model.resources.accelerator_type
    if kind and kind not in GPU_MEMORY_GIB:
        known = ", ".join(GPU_MEMORY_GIB)
        raise SetupError(
            f"accelerator_type {kind} is none of {known}. If Ray gives a node that name, pass --gpu-memory."
        )
    return GPU_MEMORY_GIB[kind] if kind else 80


def estimate(model: "ModelSettings", gpu_memory: float) -> list[str]:
    from rayllm.chat.template import describe_tool_calling
    from rayllm.deployments.executor.placement import place
    from rayllm.engine.adapters import open_adapters
    from rayllm.engine.checkpoint import open_checkpoint
    from rayllm.engine.inputs.encoding import Encoder, read_template
    from rayllm.engine.inputs.tokenizer import load_tokenizer
    from rayllm.engine.worker.estimate import estimate_memory

    placement = place(model, cluster_has_gpus=True)
    scaling = model.autoscaling
    engine = placement.engine
    gpus = sum(bundle.get("GPU", 0) for bundle in placement.bundles)
    checkpoint = open_checkpoint(model.model, engine)
    template = read_template(engine.chat_template)
    try:
        tools = describe_tool_calling(Encoder(checkpoint, load_tokenizer(model.model, engine), template))
    except SetupError as error:  # a config.json alone is enough for the sizes
        tools = f"unknown. {error}"
    weights, tokens = estimate_memory(checkpoint, engine, int(gpu_memory * GIB))
    where = f"GPUs of {gpu_memory:g} GiB" if gpus else "a CPU"
    has_cache = not checkpoint.pooling or checkpoint.pooling.is_causal
    if has_cache and tokens < checkpoint.max_model_len:
        raise SetupError(
            f"Beside {weights / GIB:.1f} GiB of weights, the cache holds about {tokens:,} tokens on {where}, "
            f"and max_model_len is {checkpoint.max_model_len:,}. Lower it, or use more GPUs."
        )
    open_adapters(model.adapters, engine.download_dir, engine.hf_token)
    cache = f"about {tokens:,} tokens on {where}, or {tokens // checkpoint.max_model_len:,} contexts"
    return [
        f"weights: {weights / GIB:.2f} GiB",
        f"cache:   {cache if has_cache else 'none, as it is an encoder'}",
        f"GPUs:    {gpus * scaling.min_replicas:g} to {gpus * scaling.max_replicas:g}, "
        f"for {scaling.min_replicas} to {scaling.max_replicas} replicas",
        f"tools:   {tools}",
    ]
