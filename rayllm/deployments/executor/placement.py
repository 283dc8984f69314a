"""What one replica of a model reserves: a placement group, with a bundle for each stage.

So a stage is on one node, and stages may be on several. The first bundle holds the replica too.
"""

from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import available_resources_per_node  # a DeveloperAPI with no public path

from rayllm.config import EngineConfig
from rayllm.deployments.settings import ModelSettings
from rayllm.errors import SetupError

# Ray's CPUs are bookkeeping, not a limit. Small shares let several replicas fit on a small machine.
DEFAULT_CPUS = 0.1
# Requests that start in one step tend to end in one, and the proxy stalls all streams while it handles such a burst.
SERVED_MAX_NUM_BATCHED_TOKENS = 2048

Bundles = list[dict[str, float]]


@dataclass(frozen=True)
class Placement:
    engine: EngineConfig  # with the device decided
    worker_options: dict[str, Any]  # for each rank's actor
    threads: int | None
    bundles: Bundles


def place(model: ModelSettings, cluster_has_gpus: bool, served: bool = True) -> Placement:
    engine, resources = model.engine, model.resources
    asks_for_gpu = bool(resources.num_gpus or resources.accelerator_type)
    if asks_for_gpu and engine.device == "cpu":
        raise SetupError(f"{model.served_name} has a GPU in `resources`, and `device: cpu`. Drop one of them.")
    on_gpu = engine.device == "cuda" or (engine.device == "auto" and (asks_for_gpu or cluster_has_gpus))
    gpus = (resources.num_gpus or 1) if on_gpu else 0
    decided: dict[str, Any] = {"device": "cuda" if on_gpu else "cpu"}
    if on_gpu and "gpu_memory_utilization" not in engine.model_fields_set:
        decided["gpu_memory_utilization"] = engine.gpu_memory_utilization * gpus
    if on_gpu and served:
        decided["max_num_batched_tokens"] = engine.max_num_batched_tokens or SERVED_MAX_NUM_BATCHED_TOKENS

    cpus = resources.num_cpus or DEFAULT_CPUS
    custom = dict(resources.custom)
    if resources.accelerator_type:
        custom[f"accelerator_type:{resources.accelerator_type}"] = 0.001  # Ray's own spelling and amount
    size = engine.tensor_parallel_size
    if gpus < 1 < round(gpus * size, 4):
        raise SetupError(f"{size} ranks with num_gpus: {gpus} do not fit on one GPU. Give each 1, or at most 1/{size}.")
    of_rank = {"CPU": cpus, **({"GPU": gpus} if gpus else {}), **custom}
    bundles = [
        {name: round(amount * size, 4) for name, amount in of_rank.items()}
        for _ in range(engine.pipeline_parallel_size)
    ]
    bundles[0]["CPU"] = round(bundles[0]["CPU"] + DEFAULT_CPUS, 4)
    return Placement(
        engine=engine.model_copy(update=decided),
        worker_options={"num_cpus": cpus, "num_gpus": gpus, "resources": custom},
        threads=max(1, int(cpus)) if resources.num_cpus else None,
        bundles=bundles,
    )


def fits(bundles: Bundles, nodes: list[dict[str, float]]) -> bool:
    """Whether each bundle finds a node, if they are placed in their order."""
    nodes = [dict(node) for node in nodes]
    for bundle in bundles:
        node = next((node for node in nodes if all(node.get(key, 0) + 1e-6 >= bundle[key] for key in bundle)), None)
        if node is None:
            return False
        node.update({key: node.get(key, 0) - bundle[key] for key in bundle})
    return True


def has_room(bundles: Bundles) -> bool:
    return fits(bundles, list(available_resources_per_node().values()))


def shortfall(model: str, bundles: Bundles) -> str:
    def listed(amounts: dict[str, float]) -> str:
        return ", ".join(f"{amounts.get(name, 0):g} {name}" for name in sorted(bundles[0]))

    needed = " and ".join(f"a node with {listed(bundle)}" for bundle in bundles)
    free = listed(ray.available_resources())
    return f"A replica of {model} cannot be placed. It needs {needed}. Free in the cluster: {free}."
