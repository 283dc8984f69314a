"""Several ranks for `LLM`: on the Ray that the program has joined, or else on a private one."""

import atexit
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from rayllm.config import EngineConfig
from rayllm.deployments.cluster.local import is_ray_running, private_ray
from rayllm.errors import SetupError

if TYPE_CHECKING:
    from rayllm.deployments.executor.core_client import EngineCoreClient

PLACEMENT_TIMEOUT_S = 20

own_ray = ExitStack()  # lasts as long as the program, since another `LLM` may be using it


@contextmanager
def start_ranks(model: str, settings: EngineConfig) -> Iterator["EngineCoreClient"]:
    if not is_ray_running():
        own_ray.enter_context(private_ray())
        atexit.register(own_ray.close)
    import ray

    from rayllm.deployments.executor.core_client import EngineCoreClient
    from rayllm.deployments.executor.placement import place, shortfall
    from rayllm.deployments.executor.worker_group import WorkerGroup
    from rayllm.deployments.settings import ModelSettings, Resources

    if not ray.is_initialized():
        ray.init("auto")
    gpus = ray.cluster_resources().get("GPU", 0)
    share = settings.gpu_memory_utilization
    shares_a_gpu = settings.device != "cpu" and 0 < gpus < settings.ranks <= 1 / share
    resources = Resources(num_gpus=share if shares_a_gpu else None)
    placement = place(ModelSettings(model=model, engine=settings, resources=resources), gpus > 0, served=False)
    group = ray.util.placement_group(placement.bundles)
    try:
        if not group.wait(PLACEMENT_TIMEOUT_S):
            raise SetupError(shortfall(model, placement.bundles))
        with closing(EngineCoreClient(WorkerGroup(model, placement, group))) as core:
            yield core
    finally:
        if ray.is_initialized():
            ray.util.remove_placement_group(group)
