"""`rayllm batch`."""

import asyncio
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rayllm.cli.flags import read_adapters, read_engine_flags, with_engine_flags
from rayllm.errors import EngineError, SetupError

if TYPE_CHECKING:
    from rayllm.batch.files import BatchFiles
    from rayllm.batch.runner import BatchModel


@with_engine_flags
def batch(
    model: Annotated[str, Argument(help="A hub name, a folder or a URI.")],
    input_file: Annotated[Path, Option("--input-file", "-i", help="One request on each line.")],
    output_file: Annotated[Path, Option("--output-file", "-o", help="If it exists, the run goes on from it.")],
    names: Annotated[
        list[str] | None, Option("--served-model-name", "--name", help="What the bodies give as `model`. One or more.")
    ] = None,
    replicas: Annotated[
        int | None, Option("--replicas", "--data-parallel-size", "-dp", min=1, help="So many engines, on Ray Data.")
    ] = None,
    lora_modules: Annotated[list[str] | None, Option(metavar="NAME=PATH", help="Adapters. One or more.")] = None,
    **flags: Any,
) -> None:
    """Answer a file in OpenAI's batch format. After a kill, the same command goes on where it stopped."""
    from tqdm import tqdm

    from rayllm.batch.files import BatchFiles
    from rayllm.batch.runner import BatchModel

    adapters = {name: absolute(path) for name, path in read_adapters(lora_modules).items()}
    if not input_file.is_file():
        raise SetupError(f"There is no file {input_file.absolute()}. A pipe will not do, since it is read twice.")
    if not output_file.parent.is_dir():
        raise SetupError(f"There is no folder {output_file.parent.absolute()} for the output.")
    spec = BatchModel.pin(absolute(model), names or [model], read_engine_flags(flags), adapters)
    try:
        with output_file.open("a+b") as output:
            files = BatchFiles(input_file, output, spec.identity)
            with tqdm(total=files.num_lines, initial=files.num_results, desc="Answering", unit="request") as progress:

                def record(result: bytes) -> None:
                    files.write(result)
                    progress.update()

                if files.num_results < files.num_lines:
                    run(spec, files, replicas, record)
            os.fsync(output.fileno())
    except (EngineError, OSError) as error:
        raise SetupError(f"{error}\nThe same command goes on from the results in {output_file}.") from error
    print(f"{output_file} has {files.num_results} results, of which {files.num_failed} are errors.", file=sys.stderr)
    if files.first_error:
        print(f"The first error: {files.first_error}\nTo try a line again, delete its result.", file=sys.stderr)


def absolute(name: str) -> str:
    """For a replica in another folder."""
    return str(path.resolve()) if (path := Path(name).expanduser()).is_dir() else name


def run(spec: "BatchModel", files: "BatchFiles", replicas: int | None, record: Callable[[bytes], None]) -> None:
    from rayllm.batch.runner import BatchRunner

    if replicas:
        from rayllm.deployments.batch import run_on_ray

        for result in run_on_ray(spec, files, replicas):
            record(result)
        return

    async def run_here() -> None:
        async for result in runner.run(files.remaining()):
            record(result)

    runner = BatchRunner(spec)
    try:
        asyncio.run(run_here())
    finally:
        runner.model.thread.submit(runner.engine.close).result()  # after any step that still runs
