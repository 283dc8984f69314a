"""Spreads the lines of a batch over several engines, with Ray Data."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rayllm.batch.files import BatchFiles, Done, Line, read_lines
from rayllm.batch.runner import BatchModel, BatchRunner
from rayllm.config import EngineConfig
from rayllm.deployments.cluster.local import is_ray_running, private_ray
from rayllm.engine.rounding import ceil_div
from rayllm.errors import EngineError, SetupError

MAX_CHUNK_LINES = 256
CHUNKS_PER_REPLICA = 8  # at once and in one engine, so that the end of one chunk overlaps the next
CPUS = 0.1

Columns = dict[str, Any]


@dataclass(frozen=True)
class Chunks:
    """Runs on the driver's node, so that no other needs the file."""

    path: Path
    done: Done
    starts: list[tuple[int, int]]  # the number and the offset of each chunk's first line
    size: int

    def read(self, batch: Columns) -> Columns:
        (index,) = batch["id"]
        remaining = (line for line in read_lines(self.path, *self.starts[index]) if line.number not in self.done)
        lines = list(islice(remaining, self.size))
        return {"number": [line.number for line in lines], "text": [line.text for line in lines]}


class Replica:
    def __init__(self, spec: BatchModel) -> None:
        logging.getLogger("ray.serve.rayllm").setLevel(logging.WARNING)  # no line for each request
        self.runner = BatchRunner(spec)

    async def __call__(self, batch: Any) -> Any:
        columns = batch.to_pydict()
        lines = (Line(number, 0, text) for number, text in zip(columns["number"], columns["text"], strict=True))
        yield type(batch).from_pydict({"result": [result async for result in self.runner.run(lines)]})


def run_on_ray(spec: BatchModel, files: BatchFiles, replicas: int) -> Iterator[bytes]:
    """Gives the results of the remaining lines, a chunk at a time."""
    size = min(MAX_CHUNK_LINES, ceil_div(files.num_lines - files.num_results, replicas * CHUNKS_PER_REPLICA))
    starts = [(line.number, line.offset) for line in islice(files.remaining(), 0, None, size)]
    chunks = Chunks(files.input_path.absolute(), files.done, starts, size)
    with ExitStack() as stack:
        if is_private := not is_ray_running():
            stack.enter_context(private_ray())
        import ray

        if not ray.is_initialized():
            ray.init("auto")
        try:
            for batch in make_dataset(spec, chunks, replicas, is_private).iter_batches(
                batch_size=None, batch_format="pyarrow", prefetch_batches=0
            ):
                yield from batch["result"].to_pylist()
        except ImportError as error:
            raise SetupError(f"--replicas needs Ray Data ({error}). Run: pip install 'ray[data]'") from error
        except ray.exceptions.RayError as error:
            raise EngineError(f"A replica has failed: {str(error).strip().splitlines()[-1]}") from error


def make_dataset(spec: BatchModel, chunks: Chunks, replicas: int, is_private: bool) -> Any:
    import ray.data

    settings, gpus = EngineConfig.parse(spec.engine), ray.cluster_resources().get("GPU", 0)
    uses_gpus = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    if uses_gpus and is_private and gpus < replicas * settings.ranks:  # a cluster may yet grow
        raise SetupError(f"{replicas} replicas need {replicas * settings.ranks} GPUs, and this machine has {gpus:g}.")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    pool = ray.data.ActorPoolStrategy(
        size=replicas,
        max_tasks_in_flight_per_actor=CHUNKS_PER_REPLICA,
        max_concurrent_calls_per_actor=CHUNKS_PER_REPLICA,
        enable_true_multi_threading=True,
    )
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return (
        ray.data.range(len(chunks.starts), override_num_blocks=len(chunks.starts))
        .map_batches(chunks.read, batch_size=1, num_cpus=0, label_selector=here)
        .map_batches(
            Replica,
            fn_constructor_args=[spec],
            compute=pool,
            batch_size=chunks.size,
            batch_format="pyarrow",
            num_cpus=CPUS,
            num_gpus=int(uses_gpus and settings.ranks == 1),  # an engine of several ranks places them itself
        )
    )
