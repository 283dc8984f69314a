"""Runs a config until it fails or is told to stop, and shows how it is doing."""

import json
import os
import shlex
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from rich.console import Console

from rayllm.api.keys import hash_key
from rayllm.deployments.cluster.local import is_ray_running, private_ray, stay_on_loopback
from rayllm.deployments.cluster.proxy import CLEAN_HEADERS, HAPROXY_MODE, private_haproxy
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.inputs.tokenizer import load_tokenizer
from rayllm.errors import SetupError

if TYPE_CHECKING:
    from rayllm.deployments.settings import AppSettings, ModelSettings

POLL_S = 0.25
REPEAT_S = 1  # a Ctrl-C so soon after the first signal is a wrapper's copy of it

console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False)


def run_server(config: dict[str, Any]) -> None:
    if private := not is_ray_running():
        stay_on_loopback()
    # Only now, since Ray reads its environment when it is imported.
    from rayllm.deployments import serve_config
    from rayllm.deployments.cluster import launch, status

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        with suppress(AttributeError, KeyError, TypeError):  # the check names what is malformed
            hide_keys(config)
            choose_proxy(config, stack.enter_context(private_haproxy()) if private else {})
        settings = serve_config.check_config(config)
        if private:
            check_port_is_free(config["http_options"])
            console.print("Starting Ray")
            stack.enter_context(private_ray(namespace="serve"))
        launch.connect(settings.values(), may_grow=not private)
        if status.is_serve_running():
            launch.check_nothing_is_replaced(config, status.serve_details())
        elif not private:
            check_port_is_free(config["http_options"])
        interrupt_on_signals()  # Ray's own handler ends the process at once
        names = launch.deploy(config)
        stack.callback(drain, names)
        shown = None
        while waiting := launch.not_ready(names):
            if waiting != shown:
                console.print(f"Starting {', '.join(shown := waiting)}")
            time.sleep(POLL_S)
        for name, application in settings.items():
            announce(status.find_url(status.serve_details(), name), application)
        while launch.status_with(names):  # a later redeploy that fails leaves the old version serving
            time.sleep(10 * POLL_S)


def interrupt_on_signals() -> None:
    """The first signal starts the drain, and only a later Ctrl-C cuts it: `timeout` and shells send theirs twice."""
    first: float | None = None

    def interrupt(number: int, frame: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            raise KeyboardInterrupt
        if number == signal.SIGINT and time.monotonic() - first > REPEAT_S:
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    signal.signal(signal.SIGINT, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, interrupt)


def hide_keys(config: dict[str, Any]) -> None:
    """Ray logs an application's arguments, so it gets only the hashes."""
    for application in config["applications"]:
        args = application.get("args") or {}
        if isinstance(args.get("api_keys"), list):
            args["api_keys"] = [*map(hash_key, args["api_keys"])]


def choose_proxy(config: dict[str, Any], haproxy: dict[str, str]) -> None:
    """HAProxy mode on a private Ray, unless the config or the environment says otherwise. It has no TLS."""
    own = config.setdefault("controller_options", {}).setdefault("runtime_env", {})
    defaults = CLEAN_HEADERS | haproxy
    own["env_vars"] = {name: os.environ.get(name, value) for name, value in defaults.items()} | own.get("env_vars", {})
    # Without Ray's token, its statistics would be open on every interface.
    if config["http_options"].get("ssl_certfile") or os.environ.get("RAY_AUTH_MODE") == "disabled":
        own["env_vars"][HAPROXY_MODE] = "0"


def check_port_is_free(http: dict[str, Any]) -> None:
    """Serve would try again for minutes."""
    address = http["host"], int(http["port"])
    try:
        socket.create_server(address, family=socket.getaddrinfo(*address)[0][0]).close()
    except (OSError, OverflowError) as error:
        raise SetupError(f"Cannot listen on {address[0]}:{address[1]} ({error}). Choose another --port.") from None


def announce(url: str, application: "AppSettings") -> None:
    route, body = example_request(application.models[0])
    key = ' -H "Authorization: Bearer $KEY"' * application.has_keys
    console.print(f"\nServing at {url}, with a page at {url.removesuffix('v1')}", style="bold green")
    console.print(f"Try: curl {url}/{route} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}\n")


POOLING_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "embed": ("embeddings", {"input": "Hello!"}),
    "classify": ("../classify", {"input": "Hello!"}),
    "score": ("rerank", {"query": "A greeting", "documents": ["Hello!", "Goodbye."]}),
}


def example_request(model: "ModelSettings") -> tuple[str, str]:
    """One that this model can answer."""
    body: dict[str, Any] = {"model": model.served_name}
    with suppress(SetupError):  # its files may be only on the cluster's nodes
        if pooling := open_checkpoint(model.model, model.engine).pooling:
            route, fields = POOLING_EXAMPLES[pooling.task]
            return route, json.dumps(body | fields)
        tokenizer = load_tokenizer(model.model, model.engine)
        if tokenizer is None:
            return "completions", json.dumps(body | {"prompt": [1, 2, 3]})
        if (
            model.engine.chat_template
            or tokenizer.config.get("chat_template")
            or any(tokenizer.folder.glob("chat_template*"))
        ):
            return "chat/completions", json.dumps(body | {"messages": [{"role": "user", "content": "Hello!"}]})
    return "completions", json.dumps(body | {"prompt": "Once upon a time"})


def drain(names: list[str]) -> None:
    from rayllm.deployments.cluster import launch

    with suppress(OSError):  # the signal may have taken the terminal away, or a `tee`
        print("Finishing the requests that run. Press Ctrl-C to cut them.", file=sys.stderr)
    with suppress(KeyboardInterrupt):
        launch.delete(names)
