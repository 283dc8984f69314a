import asyncio
import random
from collections import Counter, deque
from types import SimpleNamespace

from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from rayllm import SamplingParams
from rayllm.deployments.ingress.routing import PrefixRouter, choose, within_bound
from rayllm.deployments.messages import GenerateCall
from rayllm.engine.request import Request
from rayllm.engine.step import Adapter, MediaItem

IDLE = dict.fromkeys("abcd", 0)


def prompt(seed, length=256):
    return random.Random(seed).choices(range(1000), k=length)


def route(tokens, loads=IDLE, adapter=None):
    request = Request("", tokens, SamplingParams(), adapter=adapter and Adapter(adapter, "", adapter))
    return choose(request, loads, within_bound(loads))


def is_spread(replicas):
    counts = Counter(replicas)
    return counts.keys() == IDLE.keys() and max(counts.values()) < 2 * min(counts.values())


def test_prefixes_are_spread_and_then_stay():
    homes = [route(prompt(seed)) for seed in range(200)]
    assert is_spread(homes)
    assert [route(prompt(seed) + prompt(-1, 64), IDLE | {"a": 3}) for seed in range(200)] == homes


def test_the_same_text_is_spread_by_its_image():
    items = (MediaItem(bytes([number]), 5, 200, 195, None, b"") for number in range(200))
    assert is_spread(choose(Request("", prompt(0), SamplingParams(), media=[item]), IDLE, [*IDLE]) for item in items)


def test_only_the_prefixes_of_a_replica_that_is_far_busier_or_gone_move():
    for seed in range(50):
        home, busy, gone = (route(prompt(seed), loads) for loads in (IDLE, IDLE | {"a": 9}, dict.fromkeys("bcd", 0)))
        assert busy == gone and (gone == home or home == "a")


def test_a_short_system_prompt_draws_nobody_and_a_short_prompt_takes_the_least_busy():
    assert is_spread(route(prompt(0, 64) + prompt(seed, 512)) for seed in range(1, 200))
    assert route(prompt(0, 20), {"a": 2, "b": 1, "c": 2}) == "b"


def test_a_conversation_that_grows_to_20000_tokens_moves_at_most_three_times():
    whole = prompt(0, 20_000)
    homes = [route(whole[:length], dict.fromkeys(map(str, range(99)), 0)) for length in range(100, 20_000, 100)]
    assert len(set(homes)) <= 4


def test_an_adapter_has_one_replica_until_that_is_far_busier():
    homes = {adapter: route([1], adapter=adapter) for adapter in map(str, range(100))}
    assert is_spread(homes.values())
    assert all(route(prompt(seed), adapter=adapter) == homes[adapter] for seed in range(5) for adapter in homes)
    assert len({route(prompt(seed), IDLE | {homes["0"]: 9}, "0") for seed in range(50)} - {homes["0"]}) == 3


class IdleReplica(SimpleNamespace):
    async def get_queue_len(self, deadline_s):
        return 0

    def push_proxy_handle(self, handle):
        pass


class Queue:
    """Serve's own router with no cluster. The order rests on its private names, so these tests guard them."""

    def __init__(self):
        self.router = PrefixRouter(DeploymentID("m"), DeploymentHandleSource.UNKNOWN)
        self.routed = []

    async def wait(self, name, priority, is_retry=False):
        call = GenerateCall([Request(name, [1], SamplingParams(), priority=priority)], "", None, None, 0)
        pending = PendingRequest([call], {}, RequestMetadata(name, name))
        if is_retry:  # a full replica has sent it back, so it is older than the rest
            pending.created_at -= 100
        await self.router._choose_replica_for_request(pending, is_retry=is_retry)
        self.routed.append(name)

    def add_replica(self):
        fields = {"max_ongoing_requests": 99, "replica_metadata": {}, "routing_stats": {}}
        self.router.update_replicas([IdleReplica(replica_id=ReplicaID("r", DeploymentID("m")), **fields)])


def test_serves_queue_is_ordered_by_priority_and_then_by_arrival():
    async def main():
        queue = Queue()
        arrivals = [("gone", -9), ("a", 0), ("b", 5), ("c", 0), ("d", -1), ("e", 0), ("f", 5, True)]
        gone, *waiting = (asyncio.create_task(queue.wait(*arrival)) for arrival in arrivals)
        await asyncio.sleep(0)
        gone.cancel()
        queue.add_replica()
        await asyncio.wait_for(asyncio.gather(*waiting), 30)
        assert queue.routed == [*"dacefb"]

    asyncio.run(main())


def test_requests_that_give_up_behind_an_urgent_one_are_not_kept():
    async def main():
        queue = Queue()
        urgent = asyncio.create_task(queue.wait("urgent", -1))
        for number in range(500):
            task = asyncio.create_task(queue.wait(str(number), 0))
            await asyncio.sleep(0)
            task.cancel()
        assert max(len(held) for held in vars(queue.router).values() if isinstance(held, deque)) < 100
        queue.add_replica()
        await asyncio.wait_for(urgent, 30)

    asyncio.run(main())
