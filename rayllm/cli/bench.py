"""`rayllm bench`."""

import asyncio
import json
import os
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Argument, Exit, Option

from rayllm.errors import SetupError


def bench(
    url: Annotated[str, Argument(help="The base URL of any OpenAI-compatible server.")] = "http://127.0.0.1:8000/v1",
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    requests: Annotated[
        int | None, Option(min=1, help="Default: three for each stream, or ten seconds' worth.")
    ] = None,
    concurrency: Annotated[
        int | None, Option(min=1, help="Most streams at once. Default: 8, or any with --rate.")
    ] = None,
    rate: Annotated[float | None, Option(min=0.001, help="Requests a second, which arrive at random.")] = None,
    input_tokens: Annotated[int, Option(min=1)] = 512,
    output_tokens: Annotated[int, Option(min=1)] = 256,
    json_file: Annotated[Path | None, Option("--json", help="Where to write the figures, or - for stdout.")] = None,
) -> None:
    """Load a server with streamed completions of random tokens. A key is read from OPENAI_API_KEY."""
    from rayllm.cli.load import Load, summarize

    count = requests or (max(1, round(10 * rate)) if rate else 3 * (concurrency or 8))
    load = Load(
        url.rstrip("/").removesuffix("/v1") + "/v1",
        os.environ.get("OPENAI_API_KEY"),
        input_tokens,
        output_tokens,
    )
    figures = summarize(asyncio.run(load.run(model, count, concurrency or (count if rate else 8), rate)))
    to_stdout = str(json_file) == "-"
    console = Console(stderr=to_stdout, markup=False, highlight=False)
    console.print(
        f"{figures['completed']} of {count} requests in {figures['seconds']:.1f} s: "
        f"{figures['output_tokens_per_s']:.1f} tokens/s, {figures['requests_per_s']:.2f} requests/s"
    )
    table = Table("ms", "median", "90th", "99th")
    for key, label in (
        ("first_token_ms", "To the first token"),
        ("per_token_ms", "Each later token"),
        ("chunk_gap_ms", "Between chunks"),
    ):
        table.add_row(label, *(f"{value:.1f}" for value in figures[key].values()))
    console.print(table, *(f"{times} failed: {error}" for error, times in figures["errors"].items()), sep="\n")
    if to_stdout:
        print(json.dumps(figures))
    elif json_file:
        try:
            json_file.write_text(json.dumps(figures, indent=2) + "\n")
        except OSError as error:
            print(json.dumps(figures))
            raise SetupError(f"--json cannot be written, so the figures went to stdout: {error}") from None
    raise Exit(bool(figures["errors"]))
