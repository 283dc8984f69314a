"""`rayllm serve`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rayllm.api.keys import hash_key
from rayllm.cli.config_file import read_config
from rayllm.cli.flags import read_adapters, read_engine_flags, with_engine_flags
from rayllm.deployments import IMPORT_PATH
from rayllm.errors import SetupError


@with_engine_flags
def serve(
    model: Annotated[
        str | None, Argument(metavar="MODEL|FILE", help="A hub name, a folder, a URI, or a Ray Serve YAML file.")
    ] = None,
    model_flag: Annotated[str | None, Option("--model", hidden=True)] = None,
    flags_file: Annotated[  # `EngineCommand` reads it
        str | None, Option("--config", metavar="FILE", help="A YAML file of flags. The command line wins.")
    ] = None,
    names: Annotated[
        list[str] | None, Option("--served-model-name", "--name", help="What clients ask for. One or more.")
    ] = None,
    replicas: Annotated[int | None, Option("--data-parallel-size", "-dp", "--replicas", min=1)] = None,
    lora_modules: Annotated[list[str] | None, Option(metavar="NAME=PATH", help="Adapters. One or more.")] = None,
    adapters_dir: Annotated[str | None, Option(help="A folder or URI of adapters, asked for as MODEL:FOLDER.")] = None,
    host: Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(show_default="8000")] = None,
    root_path: Annotated[str | None, Option(help="The prefix that a reverse proxy in front strips.")] = None,
    allowed_origins: Annotated[str | None, Option(metavar="JSON", help="A list of origins, for CORS.")] = None,
    api_key: Annotated[list[str] | None, Option(help="One or more. Other users can see a command line.")] = None,
    api_keys_env: Annotated[str | None, Option(help="An environment variable that holds the API keys.")] = None,
    api_keys_file: Annotated[str | None, Option(help="A YAML file of named API keys, which is reread.")] = None,
    admin_keys_env: Annotated[str | None, Option(help="A variable with the keys that may change a model.")] = None,
    allow_anonymous: Annotated[bool, Option("--allow-anonymous", help="Listen beyond loopback with no key.")] = False,
    ssl_certfile: Annotated[str | None, Option(help="With --ssl-keyfile, serves HTTPS.")] = None,
    ssl_keyfile: str | None = None,
    **flags: Any,
) -> None:
    """Serve a model or a config file. Joins the Ray that runs here, or else starts a private one."""
    if not (source := model or model_flag) or (model and model_flag):
        raise SetupError("Name one model or config file: rayllm serve MODEL.")
    engine = read_engine_flags(flags)
    if token := engine.pop("hf_token", None):  # Ray would log it in a config
        os.environ["HF_TOKEN"] = token
    entry = given(
        name=names and names[0],
        aliases=names and names[1:],
        engine=engine,
        adapters=read_adapters(lora_modules),
        adapters_dir=adapters_dir,
        autoscaling=replicas and {"min_replicas": replicas, "max_replicas": replicas},
    )
    args = given(api_keys=[*map(hash_key, api_key or ())], api_keys_env=api_keys_env, api_keys_file=api_keys_file)
    args |= given(
        admin_keys_env=admin_keys_env, allow_anonymous=allow_anonymous, cors_origins=read_origins(allowed_origins)
    )
    if Path(source).is_file() or source.endswith((".yaml", ".yml")):
        if entry or args:
            raise SetupError("With a config file, the model's settings go in the file, not in flags.")
        config = read_config(Path(source))
    else:
        application = {
            "name": "llm",
            "import_path": IMPORT_PATH,
            "args": args | {"models": [{"model": source, **entry}]},
        }
        config = {"logging_config": {"enable_access_log": False}, "applications": [application]}
    http = given(host=host, port=port, root_path=root_path, ssl_certfile=ssl_certfile, ssl_keyfile=ssl_keyfile)
    if not isinstance(own := config.get("http_options") or {}, dict):
        raise SetupError("http_options must be a mapping, such as {host: 127.0.0.1, port: 8000}.")
    config["http_options"] = {"host": "127.0.0.1", "port": 8000} | own | http

    from rayllm.cli.server import run_server

    run_server(config)


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def read_origins(text: str | None) -> list[str]:
    """A JSON list, or one origin."""
    if not (text and text.lstrip().startswith("[")):
        return [text] if text else []
    try:
        return json.loads(text)
    except ValueError as error:
        raise SetupError(f"--allowed-origins must be a JSON list: {error}") from None
