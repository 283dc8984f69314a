"""Runs a config until it fails or is told to stop, and shows how it is doing."""

import json
import os
import shlex
import signal
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

from rich.console import Console

from rayllm.deployments.cluster.local import is_ray_running, private_ray, stay_on_loopback
from rayllm.errors import SetupError

POLL_S = 0.25

console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False)


def run_server(config: dict[str, Any]) -> None:
    if private := not is_ray_running():
        stay_on_loopback()
    # Only now, since Ray reads its environment when it is imported.
    from rayllm.deployments import serve_config
    from rayllm.deployments.cluster import launch, status

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        with console.status("Starting Ray") as progress:
            settings = serve_config.check_config(config)
            if private:
                check_port_is_free(config["http_options"])
                hide_keys(config)
                stack.enter_context(private_ray(namespace="serve"))
            launch.connect(settings.values(), may_grow=not private)
            for stop in signal.SIGTERM, signal.SIGINT:  # Ray's own handler ends the process at once
                signal.signal(stop, signal.default_int_handler)
            names = launch.deploy(config)
            stack.callback(drain, names)
            while waiting := launch.not_ready(names):
                progress.update(f"Starting {', '.join(waiting)}")
                time.sleep(POLL_S)
        for name, application in settings.items():
            has_keys = bool(application.api_keys or application.api_keys_env)
            announce(status.find_url(name), application.models[0].served_name, has_keys)
        while True:
            launch.not_ready(names)  # raises if one has failed
            time.sleep(10 * POLL_S)


def hide_keys(config: dict[str, Any]) -> None:
    """Ray logs an application's arguments. The actors of a private Ray inherit this environment."""
    for index, application in enumerate(config["applications"]):
        args = application.get("args") or {}
        if args.get("api_keys") and not args.get("api_keys_env"):
            args["api_keys_env"] = f"RAYLLM_API_KEYS_{index}"
            os.environ[args["api_keys_env"]] = ",".join(args.pop("api_keys"))


def check_port_is_free(http: dict[str, Any]) -> None:
    """Serve would try again for minutes."""
    address = http["host"], int(http["port"])
    try:
        socket.create_server(address, family=socket.getaddrinfo(*address)[0][0]).close()
    except (OSError, OverflowError) as error:
        raise SetupError(f"Cannot listen on {address[0]}:{address[1]} ({error}). Choose another --port.") from None


def announce(url: str, model: str, has_keys: bool) -> None:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello!"}]})
    key = ' -H "Authorization: Bearer $KEY"' * has_keys
    console.print(f"\nServing at {url}, with a page at {url.removesuffix('v1')}", style="bold green")
    console.print(f"Try: curl {url}/chat/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}\n")


def drain(names: list[str]) -> None:
    from rayllm.deployments.cluster import launch

    with suppress(KeyboardInterrupt), console.status("Finishing the requests that run. Press Ctrl-C to cut them."):
        launch.delete(names)
