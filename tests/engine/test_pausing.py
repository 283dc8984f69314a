"""`AsyncLLM` under control, while requests keep coming."""

import asyncio
import threading

import pytest
from safetensors.torch import load_file

from rayllm import AsyncLLM, EngineError, RequestError, SamplingParams, SetupError
from rayllm.rl import WeightSender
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


class Stall:
    """Holds the engine's thread at the end of the next call of one of its methods."""

    def __init__(self, llm, name):
        self.reached, self.released, method = threading.Event(), threading.Event(), getattr(llm.engine, name)

        def stalled(*arguments):
            result = method(*arguments)
            self.reached.set()
            self.released.wait(60)
            return result

        setattr(llm.engine, name, stalled)

    async def __aenter__(self):
        await asyncio.to_thread(self.reached.wait, 60)

    async def __aexit__(self, *error):
        self.released.set()


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])


def test_a_reused_id_gets_nothing_of_the_request_that_had_it(run):
    async def scenario(llm):
        whole, stall = await reply(llm), Stall(llm, "step")
        first = asyncio.create_task(reply(llm, SamplingParams(max_tokens=1), "id"))
        async with stall:
            await cancel(first)
            second = asyncio.create_task(reply(llm, request_id="id"))
            while "id" not in llm.mailboxes:
                await asyncio.sleep(0)
        assert tokens(await second) == tokens(whole)

    run(scenario)


def test_an_id_is_free_once_its_request_has_finished_or_is_aborted(run):
    async def scenario(llm):
        finished = llm.generate("a", SamplingParams(max_tokens=1), "id")
        assert (await anext(finished)).finished
        aborted = llm.generate("a", PARAMS, "id")
        await anext(aborted)
        await llm.abort("id")
        running = llm.generate("a", PARAMS, "id")
        await anext(running)
        await finished.aclose()
        await aborted.aclose()
        assert [output async for output in running][-1].finished

    run(scenario)


def test_an_abort_ends_a_request_that_has_not_begun(run):
    async def scenario(llm):
        early = asyncio.create_task(reply(llm, request_id="early"))
        await asyncio.sleep(0)
        await llm.abort("early")
        assert await early is None
        await llm.pause_generation()
        held = asyncio.create_task(reply(llm, request_id="held"))
        await asyncio.sleep(0.05)
        await llm.abort("held")
        assert await held is None

    run(scenario)


def test_a_cancelled_pause_or_wake_up_strands_no_request(run):
    async def scenario(llm):
        running = await begin(llm, SamplingParams(max_tokens=250, ignore_eos=True))
        stall, pause = Stall(llm, "interrupt"), asyncio.create_task(llm.pause_generation())
        async with stall:
            await cancel(pause)
        assert (await running).finished
        await llm.sleep()
        stall, wake_up = Stall(llm, "check_open"), asyncio.create_task(llm.wake_up())
        async with stall:
            await cancel(wake_up)
        assert (await reply(llm)).finished

    run(scenario)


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


def test_kept_requests_outlast_a_refused_update(run, other, tmp_path):
    async def scenario(llm):
        whole, running = await reply(llm), await begin(llm)
        await llm.sleep(mode="keep")
        partial = load_file(other / "model.safetensors")
        del partial["model.norm.weight"]
        sender = WeightSender(partial)
        sent = asyncio.create_task(asyncio.to_thread(sender.send, partial))
        for weights in tmp_path, partial, sender.broadcast_for():
            with pytest.raises(SetupError, match=r"no config\.json|lacks the tensor"):
                await llm.update_weights(weights)
        await sent
        assert not running.done() and llm.status.asleep == {"weights", "kv_cache"}
        await llm.wake_up()
        assert tokens(await running) == tokens(whole)

    run(scenario)


def test_an_update_holds_up_no_stats_and_outlasts_its_caller(run, other):
    async def scenario(llm):
        await reply(llm)
        before, stall = llm.stats(), Stall(llm, "control")
        update = asyncio.create_task(llm.update_weights(other, "new"))
        async with stall:
            assert await asyncio.wait_for(asyncio.to_thread(llm.stats), 30) == before
            await cancel(update)
            sleep = asyncio.create_task(llm.sleep(level=2))
        await sleep  # which came after the write, and not between it and the dry run
        assert llm.status.weight_version == "new" and not llm.status.has_weights

    run(scenario)
