"""The `rayllm` command. Each subcommand imports Ray or torch only when it runs, so `--help` is quick."""

import sys

import typer

from rayllm.cli.batch import batch
from rayllm.cli.bench import bench
from rayllm.cli.check import check
from rayllm.cli.doctor import doctor
from rayllm.cli.flags import EngineCommand
from rayllm.cli.serve import serve
from rayllm.cli.tensorize import tensorize
from rayllm.errors import SetupError

app = typer.Typer(
    help="An LLM server native to Ray Serve.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for command in serve, batch:
    app.command(cls=EngineCommand)(command)
for command in check, doctor, bench, tensorize:
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="rayllm")
    except SetupError as error:
        sys.exit(f"Error: {error}")
