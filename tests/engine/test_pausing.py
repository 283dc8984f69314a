"""`AsyncLLM` under control, while requests keep coming."""

import asyncio

import pytest

from rayllm import AsyncLLM, EngineError, RequestError, SamplingParams
from tests.checkpoints import make_checkpoint

PARAMS = SamplingParams(max_tokens=60, ignore_eos=True, seed=0, n=2)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def run(tiny):
    def run(scenario):
        async def main():
            async with AsyncLLM(tiny, device="cpu", num_gpu_blocks_override=64) as llm, asyncio.timeout(60):
                await scenario(llm)

        asyncio.run(main())

    return run


async def reply(llm, params=PARAMS, request_id=None):
    outputs = [output async for output in llm.generate("Hello", params, request_id)]
    return outputs[-1] if outputs else None


async def begin(llm, params=PARAMS):
    steps, task = llm.stats().steps, asyncio.create_task(reply(llm, params))
    while llm.stats().steps < steps + 3:
        await asyncio.sleep(0)
    return task


def tokens(output):
    return [choice.token_ids for choice in output.outputs]


def test_an_update_waits_for_running_requests_and_holds_new_ones(run, other):
    async def scenario(llm):
        old, running = await reply(llm), await begin(llm)
        update = asyncio.create_task(llm.update_weights(other, "new"))
        while llm.gate.is_open.is_set():
            await asyncio.sleep(0)
        late = await reply(llm)
        assert update.done() and tokens(await running) == tokens(old) != tokens(late) == tokens(await reply(llm))
        assert (running.result().weight_version, late.weight_version) == ("0", "new")

    run(scenario)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_pause(run, mode):
    async def scenario(llm):
        whole, running = await reply(llm), await begin(llm)
        await llm.pause_generation(mode=mode, clear_cache=True)
        steps, late = llm.stats().steps, asyncio.create_task(reply(llm))
        given_up = asyncio.create_task(reply(llm, request_id="given up"))
        await asyncio.sleep(0.1)
        assert await llm.is_paused() and llm.stats().steps == steps and running.done() == (mode != "keep")
        await llm.abort("given up")
        await llm.resume_generation()
        assert tokens(await late) == tokens(whole) and await given_up is None
        for choice, expected in zip((await running).outputs, tokens(whole), strict=True):
            assert choice.finish_reason == ("abort" if mode == "abort" else "length")
            assert choice.token_ids and choice.token_ids == expected[: len(choice.token_ids)]

    run(scenario)


def test_kept_requests_outlast_a_sleep_but_not_an_update(run, other):
    async def scenario(llm):
        whole, running = await reply(llm), await begin(llm)
        await llm.sleep(mode="keep")
        assert await llm.is_sleeping() and not running.done()
        await llm.wake_up()
        assert tokens(await running) == tokens(whole)
        beams = await begin(
            llm, SamplingParams(max_tokens=99, ignore_eos=True, use_beam_search=True, n=2, temperature=0)
        )
        running = await begin(llm)
        await llm.pause_generation(mode="keep")
        await llm.update_weights(other)
        assert {choice.finish_reason for choice in (await running).outputs} == {"abort"}
        assert running.result().weight_version == "0"
        with pytest.raises(RequestError, match="aborted by"):
            await beams
        late = asyncio.create_task(reply(llm))
        await asyncio.sleep(0.05)
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            await late

    run(scenario)
