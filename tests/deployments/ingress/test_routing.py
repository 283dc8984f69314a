import random
from collections import Counter

from rayllm import SamplingParams
from rayllm.deployments.ingress.routing import choose, within_bound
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
