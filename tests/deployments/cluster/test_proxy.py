import os
import socket

import pytest

from rayllm import SetupError
from rayllm.deployments.cluster import proxy


def test_the_folder_of_the_admin_socket_is_closed_to_other_users(tmp_path, monkeypatch):
    from ray.serve._private.constants import RAY_SERVE_HAPROXY_SOCKET_PATH

    assert os.path.dirname(RAY_SERVE_HAPROXY_SOCKET_PATH) == str(proxy.DEFAULT_FOLDER)
    monkeypatch.setenv(proxy.HAPROXY_MODE, "1")
    monkeypatch.setattr(proxy, "DEFAULT_FOLDER", tmp_path)
    tmp_path.chmod(0o755)
    proxy.close_haproxy_folder()
    assert tmp_path.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(SetupError, match="is another user's"):
        proxy.close_haproxy_folder()


@pytest.mark.parametrize("name", proxy.SIDE_PORTS)
def test_a_private_port_is_kept_for_its_proxy(name):
    """Ray opens many sockets before the proxies listen, and one of them would now and then be given that port."""
    with proxy.private_haproxy() as env, socket.socket() as other:
        port = int(env[name])
        for host in "127.0.0.1", "127.0.0.2":
            with pytest.raises(OSError, match="already in use"):
                other.bind((host, port))
        for _ in "start", "restart":
            with socket.create_server(("127.0.0.1", port)) as server, socket.create_connection(server.getsockname()):
                server.accept()[0].close()
