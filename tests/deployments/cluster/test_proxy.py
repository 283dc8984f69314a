import os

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
