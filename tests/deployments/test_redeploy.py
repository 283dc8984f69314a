"""A redeploy under load loses no request."""

import asyncio
from contextlib import asynccontextmanager, suppress

import httpx
import pytest

from rayllm import SetupError
from rayllm.api.keys import hash_key
from tests.deployments.scripted import reply_of, write_model
from tests.servers import wait_until

pytestmark = pytest.mark.slow
KEY = {"x-api-key": "first"}
APPLICATION = {"runtime_env": {"env_vars": {"KEYS": "first", "OF_THE_APPLICATION": "1"}}}


@asynccontextmanager
async def under_load(site, salts):
    """Every request must get the whole reply of one of these models. Gives the salt of each reply."""
    answered, is_over = [], False

    async def client(length):
        replies = {tuple(reply_of(salt, 0, 1, length)): salt for salt in salts}
        while not is_over:
            answered.append(replies[tuple((await site.stream(headers=KEY, max_tokens=length))[0])])

    async with asyncio.TaskGroup() as clients:
        for length in 10, 15, 200:
            clients.create_task(client(length))
        yield answered
        is_over = True


def test_redeploys(site, tmp_path):
    def deploy(model, deployments=(), **args):
        application = APPLICATION | {"deployments": list(deployments)}
        return asyncio.to_thread(site.deploy, model, application=application, api_keys_env="KEYS", **args)

    # Each model's worker fails without these variables, and so does the ingress without KEYS.
    first = write_model(tmp_path / "first", 1, needs=["OF_THE_APPLICATION", "OF_THE_MODEL"])
    first["runtime_env"] = {"env_vars": {"OF_THE_MODEL": "1"}}
    broken = write_model(tmp_path / "broken", 2, needs=["WHAT_NOBODY_HAS"])
    for name in "adapter_config.json", "adapter_model.safetensors":
        (tmp_path / name).write_text("{}")
    second = write_model(tmp_path / "second", 3) | {"adapters": {"tuned": str(tmp_path)}}
    more = {"api_keys": [hash_key("second")]}

    async def main():
        await deploy(first)
        async with under_load(site, [1, 3]) as answered:
            replicas = site.pids("Model")
            with pytest.raises(SetupError, match=r"failed\. It lacks \['WHAT_NOBODY_HAS'\]"):
                await deploy(broken)
            answered.clear()
            await site.until(lambda: len(answered) > 4)
            assert set(answered) == {1} and site.pids("Model") == replicas and site.health() == "ok"

            counted = site.counter("request_success_total", headers=KEY)
            await deploy(second, **more)
            await site.until(lambda: 3 in answered and len(site.pids("Model")) == len(site.pids("Ingress")) == 1)
            tuned, _ = await site.stream(model="tuned", headers={"x-api-key": "second"}, max_tokens=3)
            assert tuned == reply_of(3, 0, 1, 3) and site.counter("request_success_total", headers=KEY) > counted

            running = site.pids("Model", "Ingress")
            await deploy(second, [{"name": "Model-m", "num_replicas": 2, "autoscaling_config": None}], **more)
            await site.until(lambda: site.status(headers=KEY)["replicas"] == {"RUNNING": 2})
            assert set(running) < set(site.pids("Model", "Ingress"))

    asyncio.run(main())


def test_with_no_room_requests_wait_for_the_new_version_and_with_too_little_they_are_told(site, tmp_path):
    def model(salt, away, **more):
        return write_model(tmp_path / str(salt), salt) | {"resources": {"custom": {"away": away}}, **more}

    async def main():
        await asyncio.to_thread(site.deploy, model(1, away=1))
        async with under_load(site, [1, 2]) as answered:
            await asyncio.to_thread(site.deploy, model(2, away=1))
            await site.until(lambda: 2 in answered)

    asyncio.run(main())
    site.deploy(model(3, away=2, queue_timeout_s=1, drain_timeout_s=1), wait=False)

    def refusal():
        with suppress(httpx.TimeoutException):  # in the old ingress, which waits longer
            response = site.http.post("/v1/completions", json={"prompt": [1]}, timeout=3)
            return response.status_code == 503 and "1 away" in response.text and response.text

    assert "It needs a node with 0.2 CPU, 2 away. Free in the cluster:" in wait_until(refusal)
    assert site.health() == "starting"
