"""The admin routes and `adapters_dir`, over a scripted model. `deployments/test_control.py` has real replicas."""

import asyncio
import threading

import httpx
import pytest

from rayllm.api.control_state import ControlState
from rayllm.api.keys import Keys
from rayllm.engine.request import INTERRUPTED, Delta
from rayllm.engine.step import Adapter
from tests.api.test_operations import ROUTES, Server, processor, processor_of  # noqa: F401

CHANGES = {
    "/update_weights_from_disk": {"model_path": "new"},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "a"},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
    **{path: {} for path in ("/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache")},
    **dict.fromkeys(["/is_paused", "/is_sleeping"]),
}


class Control:
    state = ControlState()

    async def change(self, method, *arguments):
        self.state = getattr(self.state, method)(*arguments)
        return self.state


@pytest.fixture
def serve(processor, monkeypatch):  # noqa: F811
    monkeypatch.setattr(processor, "takes_adapters", True)

    def serve(keys):
        server = Server(processor, keys)
        server.model.replicas = lambda: {"RUNNING": 1}
        server.catalog = server.app.state.catalog
        server.catalog.controls = {"m": Control()}
        return server

    return serve


def write_adapter(folder):
    folder.mkdir(parents=True)
    for name in "adapter_config.json", "adapter_model.safetensors":
        (folder / name).write_text(folder.name)
    return str(folder)


@pytest.mark.parametrize(
    ("keys", "key", "status"),
    [
        (None, None, 404),
        (Keys(admin_keys=["root"]), None, 404),
        (Keys(admin_keys=["root"]), "guess", 404),
        (Keys(["user"], admin_keys=["root"]), "user", 404),
        (Keys(["user"], admin_keys=["root"]), None, 401),
    ],
)
def test_to_others_the_routes_do_not_exist(serve, keys, key, status):
    server = serve(keys)
    assert server.call("/v1/completions", {"prompt": "a"}, key).status_code == (401 if status == 401 else 200)
    for path, body in CHANGES.items():
        assert server.call(path, body, key).status_code == server.call(path, None, key).status_code == status
        assert path not in server.call("/openapi.json", None, key).text
    assert server.catalog.controls["m"].state == ControlState()


def test_an_admin_key_from_the_file(serve, tmp_path):
    (tmp_path / "keys").write_text("- {name: trainer, key: root, scope: admin}")
    server = serve(Keys(file=str(tmp_path / "keys")))

    def call(path, body=None):
        return server.call(path, body, "root")

    assert call("/sleep?level=2", {}).is_success and call("/pause?mode=keep", {}).is_success
    assert call("/wake_up?tags=weights", {}).json() == {"is_sleeping": True}
    assert call("/wake_up", {}).json() == {"is_sleeping": False} and call("/is_paused").json() == {"is_paused": True}
    for version, named in (None, "1"), (7, "7"):
        body = {"model_path": "new", "weight_version": version}
        assert call("/update_weights_from_disk", body).json()["weight_version"] == named
    for path, body, status, field in [
        ("/sleep?level=3", {}, 400, "level"),
        ("/pause?mode=soon", {}, 400, "mode"),
        ("/wake_up?tags=cache", {}, 400, "tags.0"),
        ("/resume?model=other", {}, 404, "model"),
        ("/update_weights_from_disk", {"model_path": "new", "version": "1"}, 400, "version"),
        ("/update_weights_from_disk?weight_version=9", {"model_path": "new"}, 400, "weight_version"),
        ("/pause?wait_for_inflight_requests=true", {}, 400, "wait_for_inflight_requests"),
        ("/pause", {"mode": "wait"}, 400, "body"),
        ("/sleep", {"model": "m", "options": {"level": 2}}, 400, "body"),
    ]:
        before = server.catalog.controls["m"].state
        assert (response := call(path, body)).status_code == status and response.json()["error"]["param"] == field
        assert server.catalog.controls["m"].state == before


def test_loading_and_unloading(serve, tmp_path):
    server = serve(Keys(admin_keys=["root"]))
    first, second = (write_adapter(tmp_path / name) for name in "ab")

    def load(name, path, **more):
        return server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, **more}, "root")

    def served():
        response = server.call("/v1/completions", {"model": "sql", "prompt": "a"})
        return server.model.requests[-1].adapter.path if response.is_success else response.status_code

    assert served() == 404 and load("sql", first).is_success and served() == first
    assert [one["parent"] for one in server.call("/v1/models").json()["data"]] == [None, "m"]
    assert "load_inplace" in load("sql", second).text and "is taken" in load("m", second).text
    assert load("other", str(tmp_path)).json()["error"]["param"] == "lora_path"
    assert served() == first and load("sql", second, load_inplace=True).is_success and served() == second
    unloads = [server.call("/v1/unload_lora_adapter", {"lora_name": name}, "root") for name in ("sql", "sql", "m")]
    assert [one.status_code for one in unloads] == [200, 404, 400] and served() == 404


def test_a_name_reaches_only_into_the_adapters_dir(serve, tmp_path, caplog):
    server, inside = serve(None), write_adapter(tmp_path / "adapters/sql")
    write_adapter(tmp_path / "secret"), write_adapter(tmp_path / "adapters/sql/checkpoint")
    (tmp_path / "adapters/empty").mkdir()
    server.catalog.adapters_dirs, server.catalog.aliases = {"m": str(tmp_path / "adapters")}, {"a:b": "m"}
    for name in "m:sql", "a:b:sql":
        assert server.call("/v1/completions", {"model": name, "prompt": "a"}).json()["model"] == name
        assert server.model.requests.pop().adapter.path == inside
    outside = [
        "../secret",
        str(tmp_path / "secret"),
        "..",
        ".",
        "",
        "sql/checkpoint",
        "sql\n",
        "%2e%2e",
        "a\0",
        "a" * 999,
    ]
    for folder in *outside, "absent", "empty":
        response = server.call("/v1/completions", {"model": f"m:{folder}", "prompt": "a"})
        assert response.status_code == 404 and "adapters" not in response.json()["error"]["message"].replace(folder, "")
    assert not server.model.requests
    assert [server.call(f"/v1/models/m:{name}").status_code for name in ("sql", "absent")] == [200, 404]
    assert "adapters_dir" not in caplog.text
    server.catalog.adapters_dirs["m"] = str(tmp_path / "typo")
    assert server.call("/v1/models/m:sql").status_code == 404 and f"{tmp_path}/typo" in caplog.text


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_uses_the_adapter_that_it_is_asked_for(serve, monkeypatch, path):
    server, adapter = serve(None), Adapter("m:sql", "s3://bucket/sql", "digest")
    server.catalog.adapters_dirs = {"m": "s3://bucket"}
    monkeypatch.setattr("rayllm.api.model.open_adapter_in", lambda *_: adapter)
    assert server.call(path, ROUTES[path] | {"model": "m:sql"}).is_success
    assert [request.adapter for request in server.model.requests] == [adapter]


def test_adapters_that_download_hold_up_no_other_request(serve, monkeypatch):
    server, downloaded = serve(None), threading.Event()
    server.catalog.adapters_dirs = {"m": "s3://bucket"}
    adapter = Adapter("m:sql", "s3://bucket/sql", "digest")
    monkeypatch.setattr("rayllm.api.model.open_adapter_in", lambda *_: downloaded.wait() and adapter)

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(server.app), base_url="http://localhost") as http:
            bodies = [{"model": model, "prompt": "a"} for model in ["m:sql"] * 40 + ["m"]]
            calls = [asyncio.create_task(http.post("/v1/completions", json=body)) for body in bodies]
            done, _ = await asyncio.wait(calls, timeout=30, return_when=asyncio.FIRST_COMPLETED)
            downloaded.set()
            assert done == {calls[-1]} and all(one.is_success for one in await asyncio.gather(*calls))

    asyncio.run(main())


@pytest.mark.parametrize("path", ROUTES)
def test_a_reply_names_its_version_and_an_aborted_one_never_passes_for_whole(serve, path):
    server = serve(None)

    def call(reason, **fields):
        async def generate(requests):
            yield [Delta(requests[0].id, 0, "a", [1], reason, weight_version="7", **fields)]

        server.model.generate = generate
        return server.call(path, ROUTES[path])

    assert path == "/generate" or call("length").json()["weight_version"] == "7"
    assert call("abort", error=INTERRUPTED).status_code == 503
    aborted = call("abort")
    assert (
        aborted.json()["choices"][0]["finish_reason"] == "abort"
        if "completions" in path
        else aborted.status_code == 503
    )
