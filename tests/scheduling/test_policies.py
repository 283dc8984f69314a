"""Who runs when, and what the cache groups save."""

import random

import pytest

from rayllm import SamplingParams
from rayllm.config import EngineConfig
from rayllm.engine.cache_spec import GroupLayout, RecurrentState, SlidingWindow
from rayllm.engine.core import EngineCore
from rayllm.engine.request import SequenceRequest
from rayllm.engine.scheduling import offline
from rayllm.engine.scheduling.draft_length import SteadyDraftLength
from rayllm.engine.step import Adapter, Capacity
from tests.scheduling.fake import VOCABULARY, FakeWorker

A, B = (Adapter(name, name, name) for name in "ab")


def start(**capacity):
    sizes = {"max_num_seqs": 32, "max_num_batched_tokens": 256, "block_size": 4, "device_pages": 400}
    core = EngineCore(FakeWorker(Capacity(**sizes | capacity), random.Random(0)), EngineConfig())
    core.executor.loaded = {"a", "b"}
    return core


def add(core, number, prompt, reply, **options):
    params = SamplingParams(seed=0, max_tokens=reply, cache_salt=options.pop("salt", None))
    core.scheduler.add(SequenceRequest(number, prompt, len(prompt), params, [], **options))


def finish(core):
    updates = []
    while core.busy:
        updates += core.step()
    return updates


def step_sizes(offline_batch, weight_bytes):
    core = start(gpu_weight_bytes=weight_bytes)
    sizes, submit = [], core.executor.submit
    core.executor.submit = lambda step: (sizes.append(sum(step.num_scheduled_tokens)), submit(step))
    for number, reply in enumerate([24] + [4] * 30):
        add(core, number, [1] * 8, reply, offline_batch=offline_batch, salt=str(number))
        if not number:
            core.step()
    finish(core)
    return sizes


def test_an_offline_batch_of_a_heavy_model_fills_its_steps_evenly_and_takes_no_more(monkeypatch):
    monkeypatch.setattr(offline, "BUDGET_UNIT", 16)
    served, spread = (step_sizes(is_offline, offline.MIN_WEIGHT_BYTES) for is_offline in (False, True))
    assert (len(spread), sum(spread)) == (len(served), sum(served))
    assert served.count(1) > 15 and spread.count(16) > 15
    assert step_sizes(True, offline.MIN_WEIGHT_BYTES - 1) == served


def test_others_pass_a_request_whose_adapter_has_no_slot_and_it_is_not_starved():
    core, first_steps = start(max_loras=1), {}
    add(core, 0, [1], 6, adapter=A)
    add(core, 1, [1], 6, adapter=B)
    add(core, 2, [1], 6)
    for step in range(30):  # the busy adapter is asked for again and again
        add(core, 10 + step, [1], 6, adapter=A)
        for update in core.step():
            first_steps.setdefault(update.id, step)
    assert first_steps[2] == 0 and 0 < first_steps[1] < 10 and 10 in first_steps


def test_a_lower_priority_runs_first_and_is_preempted_last():
    core = start(max_num_seqs=1)
    for number, priority in enumerate([0, 5, -1, 0]):
        add(core, number, [1], 1, priority=priority)
    assert [update.id for update in finish(core)] == [2, 0, 3, 1]
    core = start(device_pages=8)
    add(core, 0, [1], 28)
    core.step()
    add(core, 1, [2], 28, priority=-1)
    assert [update.id for update in finish(core) if update.finish_reason] == [1, 0]
    assert core.stats().preemptions


def test_a_window_holds_a_few_blocks_however_long_its_sequence():
    core = start(groups=(GroupLayout(SlidingWindow(8), 1, 7),), device_pages=7, max_num_batched_tokens=12)
    add(core, 0, [1] * 100, 100)
    assert sum(len(update.tokens) for update in finish(core)) == 100 and not core.stats().preemptions


def test_a_recurrent_model_computes_little_more_than_what_is_new():
    core = start(groups=(GroupLayout(max_blocks=100), GroupLayout(RecurrentState(4), 5, 1, 100)))
    system, *texts = (random.Random(seed).choices(range(VOCABULARY), k=60) for seed in range(5))

    def ask(prompt):
        add(core, core.stats().steps, prompt, 30)
        updates = finish(core)
        return updates[0].cached_tokens, [token for update in updates for token in update.tokens]

    prompt = system + texts[0]
    _, reply = ask(prompt)
    assert ask(prompt + reply + texts[1])[0] >= len(prompt + reply) - 8
    assert ask(prompt[:-3] + texts[2])[0] >= len(prompt) - 8  # its template dropped the thought
    ask(system + texts[2])  # the first to leave the system prompt another way caches the state there
    assert ask(system + texts[3])[0] == len(system)


def speedup_of_a_head(rate, cost):
    rng, policy, tokens, time = random.Random(0), SteadyDraftLength(5, 5, cost), 0, 0
    for step in range(5000):
        drafts = policy.next(step)
        accepted = next((index for index in range(drafts) if rng.random() >= rate), drafts)
        if drafts:
            policy.update(drafts, accepted)
        tokens, time = tokens + 1 + accepted, time + 1 + cost * drafts
    return tokens / time


@pytest.mark.parametrize("cost", [0.08, 0.25])
def test_a_head_that_misses_costs_little_and_one_that_hits_drafts_as_much_as_pays(cost):
    assert all(speedup_of_a_head(rate, cost) > 0.98 for rate in (0, 0.1, 0.2, 0.3))
    for rate in 0.5, 0.7, 0.9:
        best = max(sum(rate**index for index in range(drafts + 1)) / (1 + cost * drafts) for drafts in range(6))
        assert speedup_of_a_head(rate, cost) > 0.97 * best


def test_sequences_whose_head_misses_probe_in_the_same_steps_and_recover():
    overall = SteadyDraftLength(3, 3, 0.08)
    for _ in range(20):
        overall.update(1, 0)
    policies = {arrival: overall.for_new_sequence() for arrival in range(0, 100, 3)}
    probes = {step for arrival, policy in policies.items() for step in range(arrival, 128) if policy.next(step)}
    assert probes == {32, 64, 96}
    policies[0].update(1, 1)
    assert policies[0].next(128) and policies[0].next(129)
