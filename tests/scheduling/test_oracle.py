"""Under any settings and any traffic, the engine gives the tokens of a loop with no cache."""

import random
from collections import Counter, defaultdict

import pytest

from rayllm import SamplingParams
from rayllm.config import EngineConfig
from rayllm.engine.core import EngineCore
from rayllm.engine.request import SequenceRequest
from rayllm.engine.scheduling.block_pool import BlockCache
from rayllm.engine.scheduling.scheduler import Scheduler
from rayllm.engine.step import Adapter, Capacity
from tests.scheduling.fake import VOCABULARY, FakeWorker, next_token, score

CONTEXT = 32


def random_capacity(rng):
    block_size = rng.choice([1, 2, 4, 8])
    return Capacity(
        slots=rng.choice([1, 3, 8]),
        step_tokens=rng.choice([1, 3, 10, 64]),
        block_size=block_size,
        device_blocks=CONTEXT // block_size + rng.choice([0, 1, 5, 40]),
        host_blocks=rng.choice([0, 2, 30]),
        stages=rng.choice([1, 1, 2, 3]),
        adapter_slots=rng.choice([1, 2]),
        drafts=rng.choice([0, 1, 5]),
        draft_positions=rng.choice([12, CONTEXT]),
        cheap_tokens=rng.choice([8, 100]),
        step_unit=rng.choice([0, 2, 6]),
    )


def random_requests(rng):
    stems = [rng.choices(range(VOCABULARY), k=16) for _ in range(2)]
    adapters = [None, *(Adapter(name, name, name) for name in "abc"[: rng.choice([0, 0, 3])])]
    for number in range(rng.randint(1, 12)):
        prompt = rng.choice(stems)[: rng.randint(1, 16)] + rng.choices(range(VOCABULARY), k=rng.choice([0, 3]))
        params = SamplingParams(
            seed=rng.randrange(2),
            max_tokens=rng.choice([rng.randint(0, 8), CONTEXT - len(prompt)]),
            prompt_logprobs=rng.choice([None, None, 0]),
        )
        ends = rng.choice([[], [], [0]])
        options = {"group_id": number, "adapter": rng.choice(adapters), "offline_batch": rng.random() < 0.7}
        yield SequenceRequest(number, prompt, len(prompt), params, ends, **options)


def plain_run(request):
    prompt = request.tokens
    reply = []
    adapter = request.adapter and request.adapter.digest
    while len(reply) < request.params.max_tokens and not (reply and reply[-1] in request.end_token_ids):
        reply.append(next_token(prompt + reply, adapter, request.params.seed))
    scores = [score(prompt[:length], adapter, prompt[length]) for length in range(1, len(prompt))]
    return reply, None if request.params.prompt_logprobs is None else scores


def run_case(seed):
    rng = random.Random(seed)
    capacity = random_capacity(rng)
    requests = list(random_requests(rng))
    loop = EngineCore(FakeWorker(capacity, rng), EngineConfig(enable_prefix_caching=rng.random() < 0.8))
    arrivals = requests[::-1]
    updates = defaultdict(list)
    aborted = set()
    abort_rate = rng.choice([0, 0.05])
    arrival_rate = rng.choice([0.2, 0.95])
    for _ in range(5000):
        while arrivals and rng.random() < arrival_rate:
            loop.add(arrivals.pop())
        if rng.random() < abort_rate:
            aborted.add(victim := rng.randrange(len(requests)))
            loop.abort(victim)
        for update in loop.step():
            updates[update.id].append(update)
        if not (arrivals or loop.busy):
            break
    assert not loop.busy, f"case {seed} does not finish"

    for request in requests:
        (reply, scores), own = plain_run(request), updates[request.id]
        tokens = [token for u in own for token in u.tokens]
        finished = [u for u in own if u.finish_reason]
        assert finished == own[-1:] != [] or request.id in aborted, seed
        assert tokens == (reply if finished else reply[: len(tokens)]), seed
        assert not own or own[0].prompt_logprobs == scores, seed
    scheduler = loop.scheduler
    for pool in scheduler.cache.device, scheduler.cache.host, scheduler.adapters:
        assert not any(pool.holders) and len(pool.free) == len(pool.holders), f"case {seed} leaks"
    assert sorted(scheduler.free_slots) == list(range(capacity.slots))
    return loop.stats()


@pytest.mark.parametrize("first", range(0, 4000, 1000))
def test_the_engine_gives_the_tokens_of_a_plain_loop(first):
    met = Counter()
    for seed in range(first, first + 1000):
        stats = run_case(seed)
        met.update(hits=stats.cached_tokens > 0, preemptions=stats.preemptions > 0)
        met.update(drafts=stats.draft_tokens > stats.accepted_tokens > 0)
    assert min(met.values()) > 100, met


def step_sizes(offline_batch):
    capacity = Capacity(slots=32, step_tokens=256, block_size=4, device_blocks=400, host_blocks=0, step_unit=16)
    loop = EngineCore(FakeWorker(capacity, random.Random(0)), EngineConfig(enable_prefix_caching=False))
    sizes, submit = [], loop.executor.submit
    loop.executor.submit = lambda step: (sizes.append(sum(step.num_scheduled_tokens)), submit(step))
    for number, reply in enumerate([24] + [4] * 30):
        params = SamplingParams(seed=0, max_tokens=reply)
        loop.add(SequenceRequest(number, [1] * 8, 8, params, [], number, offline_batch=offline_batch))
        if not number:
            loop.step()
    while loop.busy:
        loop.step()
    return sizes


def test_a_patient_batch_fills_its_steps_evenly_and_takes_no_more():
    hurried, offline_batch = step_sizes(offline_batch=False), step_sizes(offline_batch=True)
    assert (len(offline_batch), sum(offline_batch)) == (len(hurried), sum(hurried))
    assert hurried.count(1) > 15 and offline_batch.count(16) > 15


def publish_before_computing(self, seq):
    keys = seq.sequence.keys(0, len(seq.sequence.tokens) // self.block_size)
    for block, key in zip(seq.blocks, keys, strict=False):
        self.cache.device.publish(block, key)


BUGS = {
    "publishes a block before it is computed": (Scheduler, "publish", publish_before_computing),
    "takes rejected drafts as computed": (Scheduler, "settle_drafts", lambda *_, accepted: None),
    "keeps a first block": (BlockCache, "release", lambda self, blocks: self.device.release(blocks[1:])),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_oracle_finds_a_planted_bug(monkeypatch, bug):
    monkeypatch.setattr(*BUGS[bug])
    with pytest.raises((AssertionError, TypeError)):  # the second, from reading a place never written
        for seed in range(200):
            run_case(seed)
