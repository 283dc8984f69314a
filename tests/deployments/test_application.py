"""What the application hands to Serve, and what its ingress refuses. Ray is played."""

import asyncio
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
from ray import serve

from rayllm import SetupError
from rayllm.deployments import application
from rayllm.deployments.ingress import deployment
from rayllm.deployments.settings import AppSettings
from tests.deployments.scripted import write_model


def deployments_of(model):
    """The ingress's and the model's."""
    ingress = application.build_application({"models": [model]})._bound_deployment
    return ingress, ingress.init_args[1][0]._bound_deployment


def play_ray(monkeypatch, runtime_env=(), has_room=True):
    context = SimpleNamespace(runtime_env=runtime_env)
    played = SimpleNamespace(is_initialized=lambda: True, cluster_resources=dict, get_runtime_context=lambda: context)
    monkeypatch.setattr(application, "ray", played)
    monkeypatch.setattr(application, "has_room", lambda bundles: has_room)


def test_the_ingress_its_replicas_and_their_ranks_are_given_one_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cached, commit = tmp_path / "models--org--model", "1" * 40
    for name in "snapshots", "refs":
        (cached / name).mkdir(parents=True)
    write_model(cached / "snapshots" / commit)
    (cached / "refs/main").write_text(commit)
    ingress, replica = deployments_of({"model": "org/model", "engine": {"download_dir": str(tmp_path)}})
    given = ingress.init_args[0].models[0], *replica.init_args
    assert [one.engine.revision for one in given] == [commit] * 3


@pytest.mark.parametrize("more", [{"pip": ["einops"]}, {"image_uri": "an-image"}], ids=list)
def test_the_runtime_env_of_the_application_reaches_every_deployment(tmp_path, monkeypatch, more):
    play_ray(monkeypatch, runtime_env={"env_vars": {"HF_HOME": "/models"}, **more})
    model = write_model(tmp_path) | {"runtime_env": {"env_vars": {"OWN": "1"}}}
    ingress, replica = (one.ray_actor_options["runtime_env"] for one in deployments_of(model))
    for runtime_env in ingress, replica:
        assert more.keys() <= runtime_env.keys() and runtime_env["env_vars"]["HF_HOME"] == "/models"
    assert "OWN" in replica["env_vars"].keys() - ingress["env_vars"].keys()


@pytest.mark.parametrize("has_room", [True, False])
def test_new_replicas_start_before_the_old_stop_if_there_is_room(tmp_path, monkeypatch, has_room):
    play_ray(monkeypatch, has_room=has_room)
    surges = [one._deployment_config.max_surge_percent for one in deployments_of(write_model(tmp_path))]
    assert surges == ([100, 25] if has_room else [0, 0])


def test_an_ingress_with_no_key_does_not_start_on_every_interface(monkeypatch):
    """`serve run` never calls `check_config`, so only the ingress can refuse."""
    details = {"proxy_location": "EveryNode", "http_options": {"host": "0.0.0.0"}}
    monkeypatch.setattr(deployment, "serve_details", lambda: details | {"applications": {"a": {"route_prefix": "/"}}})
    monkeypatch.setattr(serve, "get_replica_context", lambda: SimpleNamespace(app_name="a"))
    monkeypatch.setattr(deployment.Frontend, "start", lambda *_: pytest.fail("it started"))
    ingress = deployment.Ingress.__mro__[1]  # within Serve's wrapper
    with pytest.raises(SetupError, match="no API key"):
        asyncio.run(ingress.__new__(ingress).__init__(AppSettings.parse({"models": [{"model": "m"}]}), []))
