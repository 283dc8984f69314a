"""Under any settings and any traffic, the engine gives the tokens of a loop with no cache."""

import random
from collections import Counter, defaultdict

import pytest

from rayllm import SamplingParams
from rayllm.config import EngineConfig
from rayllm.engine.cache_spec import FullAttention, GroupLayout, RecurrentState, SlidingWindow, max_lookahead
from rayllm.engine.core import EngineCore
from rayllm.engine.request import SequenceRequest
from rayllm.engine.rounding import ceil_div
from rayllm.engine.scheduling import offline
from rayllm.engine.scheduling.cache_groups import CacheGroup, RecurrentGroup, WindowGroup
from rayllm.engine.scheduling.scheduler import Scheduler
from rayllm.engine.scheduling.sequence import Sequence
from rayllm.engine.step import Adapter, Capacity
from tests.scheduling.fake import VOCABULARY, FakeWorker, logprob, next_token

CONTEXT = 32
SEEDS = range(2200)


@pytest.fixture(autouse=True)
def small_budget_unit(monkeypatch):
    monkeypatch.setattr(offline, "BUDGET_UNIT", 2)


def random_groups(rng, block_size, step_tokens, drafts):
    window, state = SlidingWindow(rng.choice([1, 3, 8])), RecurrentState(block_size * rng.choice([1, 2]))
    full = FullAttention()
    groups, columns = [], 0
    for spec in rng.choice([[full], [window], [full, window], [full, state], [state], [full, window, state]]):
        reach = window.window + step_tokens + max_lookahead(drafts) + block_size if spec is window else CONTEXT
        blocks = 1 if spec is state else ceil_div(min(reach, CONTEXT), block_size)
        groups.append(GroupLayout(spec, rng.choice([1, 1, 3]), blocks, columns))
        columns += groups[-1].pages_per_block * blocks
    return tuple(groups), columns


def random_capacity(rng):
    block_size, step_tokens, drafts = rng.choice([1, 2, 4, 8]), rng.choice([1, 3, 10, 64]), rng.choice([0, 1, 5])
    groups, one_sequence = random_groups(rng, block_size, step_tokens, drafts)
    return Capacity(
        max_num_seqs=rng.choice([1, 3, 8, 8]),
        max_num_batched_tokens=step_tokens,
        block_size=block_size,
        device_pages=one_sequence + rng.choice([0, 1, 5, one_sequence // 2, 60]),
        host_pages=rng.choice([0, 2, 40]),
        groups=groups,
        stages=rng.choice([1, 1, 2, 3]),
        max_loras=rng.choice([1, 2]),
        max_drafts=drafts,
        max_draft_position=rng.choice([12, CONTEXT]),
        memory_bound_tokens=rng.choice([8, 100]),
        gpu_weight_bytes=rng.choice([0, offline.MIN_WEIGHT_BYTES]),
        rope_switch=rng.choice([0, 0, 0, 12]),
        **rng.choice([{}, {"hash_lookahead": 1, "draft_cost": 0.1}]) if drafts else {},
    )


def random_requests(rng):
    stems = [rng.choices(range(VOCABULARY), k=20) for _ in range(2)]
    adapters = [None, *(Adapter(name, name, name) for name in "abc"[: rng.choice([0, 0, 3])])]
    grammars = rng.choice([[None]] * 7 + [[None, "x", "y"]])
    for number in range(rng.randint(1, 12)):
        prompt = rng.choice(stems)[: rng.randint(1, 20)] + rng.choices(range(VOCABULARY), k=rng.choice([0, 3, 7]))
        params = SamplingParams(
            seed=rng.randrange(2),
            max_tokens=rng.choice([rng.randint(0, 5), CONTEXT - len(prompt)]),
            prompt_logprobs=rng.choice([None, None, 0]),
        )
        yield SequenceRequest(
            *(number, prompt, len(prompt), params, rng.choice([[], [], [0]])),
            group_id=number,
            grammar=rng.choice(grammars),
            adapter=rng.choice(adapters),
            offline_batch=rng.random() < 0.7,
            priority=rng.choice([0, 0, 0, -1]),
        )


def plain_run(request, rope_switch):
    def context(tokens):
        return request.adapter and request.adapter.digest, 0 < rope_switch < len(tokens)

    prompt, reply = request.tokens, []
    while len(reply) < request.params.max_tokens and not (reply and reply[-1] in request.end_token_ids):
        reply.append(next_token(prompt + reply, context(prompt + reply), request.params.seed))
    logprobs = [logprob(prompt[:length], context(prompt), prompt[length]) for length in range(1, len(prompt))]
    return reply, None if request.params.prompt_logprobs is None else logprobs


def check_that_nothing_is_passed_over(scheduler):
    """Only for want of an adapter slot may a sequence wait while a later one starts."""
    admit = scheduler.admit

    def checked(step):
        if seq := admit(step):
            earlier = [other for other in scheduler.waiting.values() if other.order < seq.sequence.order]
            assert all(other.request.adapter not in (None, seq.sequence.request.adapter) for other in earlier)
        assert seq or scheduler.running, "an idle engine must start what waits"
        return seq

    scheduler.admit = checked


def run_case(seed):
    rng = random.Random(seed)
    capacity = random_capacity(rng)
    requests = list(random_requests(rng))
    core = EngineCore(FakeWorker(capacity, rng), EngineConfig(enable_prefix_caching=rng.random() < 0.8))
    check_that_nothing_is_passed_over(scheduler := core.scheduler)
    arrivals = requests[::-1]
    updates = defaultdict(list)
    aborted = set()
    abort_rate = rng.choice([0, 0.05, 0.3])
    arrival_rate = rng.choice([0.2, 0.95, 0.95])
    for _ in range(5000):
        while arrivals and rng.random() < arrival_rate:
            core.add(arrivals.pop())
        if rng.random() < abort_rate:
            aborted.add(victim := rng.randrange(len(requests)))
            core.abort(victim)
        for update in core.step():
            updates[update.id].append(update)
        if not (arrivals or core.busy):
            break
    assert not core.busy, f"case {seed} does not finish"

    for request in requests:
        (reply, logprobs), own = plain_run(request, capacity.rope_switch), updates[request.id]
        tokens = [token for u in own for token in u.tokens]
        finished = [u for u in own if u.finish_reason]
        assert finished == own[-1:] != [] or request.id in aborted, seed
        assert tokens == (reply if finished else reply[: len(tokens)]), seed
        assert not own or own[0].prompt_logprobs == logprobs, seed
    for pool in scheduler.cache.pool, scheduler.cache.pool.host, scheduler.adapters.pool:
        pages = pool.free_pages + [page for block in pool.evictable for page in block.pages]
        assert sorted(pages) == list(range(pool.size)) and pool.available == pool.size, f"case {seed} leaks"
    assert sorted(scheduler.free_slots) == list(range(capacity.max_num_seqs))
    return capacity, core.stats()


def test_the_engine_gives_the_tokens_of_a_plain_loop():
    met = Counter()
    for seed in SEEDS:
        capacity, stats = run_case(seed)
        for kind in (type(group.spec) for group in capacity.groups):
            met[kind, "hits"] += stats.cached_tokens > 0
            met[kind, "preemptions"] += stats.preemptions > 0
            met[kind, "drafts"] += stats.draft_tokens > stats.accepted_tokens > 0
    assert len(met) == 9 and min(met.values()) > 50, met


def publish_before_computing(self, seq, table):
    for index, block in enumerate(
        table.blocks[: len(seq.sequence.tokens) // self.block_size - table.first], table.first
    ):
        if not block.key:
            self.pool.publish(block, self.key(seq.sequence, index))


def trim_behind_the_counted_position(self, seq, table):
    unseen = max(self.first_needed(seq.num_computed_tokens) - table.first, 0)
    self.pool.release(table.blocks[:unseen])
    del table.blocks[:unseen]
    table.first += unseen
    table.cached = max(table.cached, table.first)


def commit_drafts_too(self, seq, table, step):
    step.commits.append((seq.slot, self.boundary(seq.num_computed_tokens) * self.block_size))


def snapshot_the_state_itself(self, seq, table):
    if table.cached in table.snapshots and not table.blocks[0].key:
        self.publish(seq, table)


def hash_only_a_block_s_own_tokens(self, blocks):
    return self.hashes[0] + bytes(self.tokens[: blocks * self.block_size])


BUGS = {
    "a key ignores what a draft head has read": (Sequence, "prefix_hash", hash_only_a_block_s_own_tokens),
    "publishes a block before it is computed": (CacheGroup, "publish", publish_before_computing),
    "takes rejected drafts as computed": (Scheduler, "settle_drafts", lambda *_, accepted: None),
    "keeps a first block": (CacheGroup, "free", lambda self, seq, table: self.pool.release(table.blocks[1:])),
    "a window trims behind drafts": (WindowGroup, "trim", trim_behind_the_counted_position),
    "a window's hit lacks a block": (WindowGroup, "reused", lambda self, hits: range(max(hits - 1, 0), hits)),
    "a state takes drafts in": (RecurrentGroup, "advance", commit_drafts_too),
    "a snapshot is no copy": (RecurrentGroup, "trim", snapshot_the_state_itself),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_oracle_finds_a_planted_bug(monkeypatch, bug):
    monkeypatch.setattr(*BUGS[bug])
    with pytest.raises((AssertionError, KeyError)):  # the second, from reading a place never written
        for seed in SEEDS:
            run_case(seed)
