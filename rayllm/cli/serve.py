"""`rayllm serve`."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Option

from rayllm.cli.config_file import read_config
from rayllm.config import EngineConfig
from rayllm.deployments import IMPORT_PATH
from rayllm.errors import SetupError


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command a flag for each of the engine's settings. The settings' own model checks them."""
    own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
    for name, field in EngineConfig.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        default = field.default
        choices = "|".join(kinds[1:]) if get_origin(field.annotation) is Literal else None  # type: ignore[arg-type]
        shown = str(default) if isinstance(default, str | int | float) else False
        flag = Option(None, help=field.description, metavar=choices, show_default=shown, rich_help_panel="Engine")
        kind = next((kind for kind in (bool, int, float) if kind in kinds), str)
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=flag, annotation=kind | None))
        command.__annotations__[name] = kind | None
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return command


@with_engine_flags
def serve(
    model: Annotated[str, Argument(metavar="MODEL|FILE", help="A hub name, a folder, or a Ray Serve YAML file.")],
    name: Annotated[str | None, Option("--name", "--served-model-name", help="What clients ask for.")] = None,
    host: Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(show_default="8000")] = None,
    api_keys_env: Annotated[str | None, Option(help="An environment variable that holds the API keys.")] = None,
    ssl_certfile: Annotated[str | None, Option(help="With --ssl-keyfile, serves HTTPS.")] = None,
    ssl_keyfile: str | None = None,
    **flags: Any,
) -> None:
    """Serve a model or a config file. Joins the Ray that runs here, or else starts a private one."""
    engine = {key: value for key, value in flags.items() if value is not None}
    if extra := engine.get("model_loader_extra_config"):
        try:
            engine["model_loader_extra_config"] = json.loads(extra)
        except ValueError as error:
            raise SetupError(f"--model-loader-extra-config must be JSON: {error}") from None
    if Path(model).is_file() or model.endswith((".yaml", ".yml")):
        if engine or name or api_keys_env:
            raise SetupError("With a config file, the model's settings go in the file, not in flags.")
        config = read_config(Path(model))
    else:
        args = {"api_keys_env": api_keys_env, "models": [{"model": model, "name": name, "engine": engine}]}
        application = {"name": "llm", "import_path": IMPORT_PATH, "args": args}
        config = {"logging_config": {"enable_access_log": False}, "applications": [application]}
    http = {"host": host, "port": port, "ssl_certfile": ssl_certfile, "ssl_keyfile": ssl_keyfile}
    given = {key: value for key, value in http.items() if value is not None}
    if not isinstance(own := config.get("http_options") or {}, dict):
        raise SetupError("http_options must be a mapping, such as {host: 127.0.0.1, port: 8000}.")
    config["http_options"] = {"host": "127.0.0.1", "port": 8000} | own | given

    from rayllm.cli.server import run_server

    run_server(config)
