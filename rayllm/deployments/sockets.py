"""ZeroMQ between nodes."""

from typing import Any

import zmq


def listen(socket: "zmq.Socket[Any]", host: str) -> str:
    """Binds to a free port on that address alone, and gives the URL."""
    socket.ipv6 = ":" in host
    socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)
