"""ZeroMQ between processes. Every connection is encrypted, and needs a key that only Ray's calls carry."""

from typing import Any

import zmq
from msgspec import Struct


class Address(Struct, frozen=True):
    """Where a socket listens, and its key. CurveZMQ never sends the key, and ignores a peer that lacks it."""

    url: str
    key: bytes

    def __repr__(self) -> str:
        return f"Address({self.url})"


def listen(socket: "zmq.Socket[Any]", host: str) -> Address:
    """Binds to a free port on that address alone."""
    key, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_server = True
    socket.ipv6 = ":" in host
    socket.hwm = socket.linger = 0
    socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
    return Address(socket.getsockopt_string(zmq.LAST_ENDPOINT), key)


def connect(socket: "zmq.Socket[Any]", address: Address) -> None:
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = address.key
    socket.ipv6 = True
    socket.hwm = socket.linger = 0
    socket.connect(address.url)


def new_socket(kind: int) -> zmq.SyncSocket:
    return zmq.Context.instance().socket(kind)
