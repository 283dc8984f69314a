"""An admin's changes reach every replica, and outlast any one process."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress

import httpx
import pytest
from safetensors.torch import load_file, save_file

from rayllm import LLM, LoRARequest, SamplingParams
from rayllm.deployments import IMPORT_PATH
from tests.checkpoints import make_checkpoint
from tests.references import make_adapter
from tests.servers import wait_until

pytestmark = pytest.mark.slow
APPLICATION = {"import_path": IMPORT_PATH, "runtime_env": {"env_vars": {"ADMINS": "root"}}}
BODY = {"prompt": [1], "seed": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}


def reply_of(model, adapter=None):
    with LLM(model, device="cpu", enable_lora=True, num_gpu_blocks_override=512) as llm:
        params = SamplingParams(seed=0, max_tokens=8, ignore_eos=True)
        (output,) = llm.generate([[1]], params, lora_request=adapter and LoRARequest("a", 1, adapter), use_tqdm=False)
    return output.outputs[0].token_ids


def test_weights_pauses_sleep_and_adapters(site, tiny, tmp_path):
    new = make_checkpoint(tmp_path / "new", seed=1, max_position_embeddings=8192)
    broken = shutil.copytree(new, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"0" * 99)
    partial = shutil.copytree(new, tmp_path / "partial")
    save_file(dict([*load_file(new / "model.safetensors").items()][1:]), partial / "model.safetensors")
    make_adapter(sql := tmp_path / "adapters/sql", tiny, lora_alpha=64)
    make_adapter(too_large := tmp_path / "too_large", tiny, r=32)
    first, updated, adapted = reply_of(tiny), reply_of(new), reply_of(new, sql)
    assert len({*map(tuple, (first, updated, adapted))}) == 3
    model = {"model": tiny, "name": "m", "adapters_dir": str(sql.parent), "engine": {"device": "cpu"}}
    model["autoscaling"] = {"min_replicas": 2, "max_replicas": 2}
    site.deploy(model, application=APPLICATION, admin_keys_env="ADMINS")

    def admin(path, status=200, **body):
        response = httpx.post(f"{site.url}{path}", json=body, headers={"x-api-key": "root"}, timeout=120)
        assert response.status_code == status, response.text
        return response.text

    async def ask(**body):
        async with httpx.AsyncClient(timeout=120) as client:
            reply = (await client.post(f"{site.url}/v1/completions", json=BODY | body)).raise_for_status().json()
        return reply["weight_version"], reply["choices"][0]["token_ids"]

    async def all_answer(version, tokens, **body):
        """So many at once reach both replicas."""
        assert await asyncio.gather(*(ask(**body) for _ in range(12))) == [(version, tokens)] * 12

    async def main():
        await asyncio.to_thread(admin, "/sleep?level=2")
        waiting = asyncio.create_task(all_answer("0", first))
        await asyncio.sleep(0.5)
        assert not waiting.done()
        await asyncio.to_thread(admin, "/wake_up")
        await waiting

        stream = asyncio.create_task(site.stream(tokens := [], max_tokens=8000))
        await site.until(lambda: len(tokens) >= 8)
        await asyncio.to_thread(admin, "/pause?mode=keep")
        waiting = asyncio.create_task(all_answer("7", updated))
        assert "truncated" in await asyncio.to_thread(admin, "/update_weights_from_disk", 400, model_path=str(broken))
        assert "lacks" in await asyncio.to_thread(admin, "/update_weights_from_disk", 400, model_path=str(partial))
        assert not stream.done()
        await asyncio.to_thread(admin, "/update_weights_from_disk", model_path=str(new), weight_version="7")
        await stream
        assert tokens[:8] == first and len(tokens) < 8000 and not waiting.done()
        await asyncio.to_thread(admin, "/resume")
        await waiting

        assert "max_lora_rank" in admin("/v1/load_lora_adapter", 400, lora_name="big", lora_path=str(too_large))
        admin("/v1/load_lora_adapter", lora_name="tuned", lora_path=str(sql))
        await all_answer("7", adapted, model="m:sql")

    asyncio.run(main())

    def has_state_again():
        (pid,) = site.pids("Monitor") or [killed]
        return pid != killed and admin("/reset_prefix_cache")

    killed = site.kill("Monitor")
    wait_until(has_state_again)
    old = site.pids("Model", "Ingress")
    for pid in old:
        os.kill(pid, signal.SIGKILL)

    def is_replaced():
        with suppress(httpx.HTTPError, ValueError):
            return not set(old) & set(site.pids("Model", "Ingress")) and site.status()["replicas"] == {"RUNNING": 2}

    wait_until(is_replaced)
    admin("/reset_prefix_cache")  # which must not wait for the dead
    asyncio.run(all_answer("7", adapted, model="tuned"))
