import random
from collections import Counter

from rayllm.deployments.ingress.routing import PrefixMemory

IDLE = {"a": 0, "b": 0}


def prompt(seed, length=256):
    return random.Random(seed).choices(range(1000), k=length)


def test_prefixes_are_spread_and_then_stay():
    memory = PrefixMemory()
    homes = [memory.choose(prompt(seed), IDLE) for seed in range(20)]
    assert Counter(homes) == {"a": 10, "b": 10}
    assert [memory.choose(prompt(seed) + prompt(-1, 64), {"a": 3, "b": 0}) for seed in range(20)] == homes


def test_a_replica_that_is_clearly_busier_or_gone_is_passed_over():
    memory = PrefixMemory()
    assert memory.choose(prompt(0), IDLE) == "a"
    assert memory.choose(prompt(0), {"a": 9, "b": 0}) == "b"
    assert memory.choose(prompt(0), {"c": 5}) == "c"


def test_a_short_system_prompt_draws_nobody():
    memory = PrefixMemory()
    assert Counter(memory.choose(prompt(0, 64) + prompt(seed, 512), IDLE) for seed in range(1, 11)) == {"a": 5, "b": 5}


def test_an_adapter_goes_where_it_is():
    memory = PrefixMemory()
    homes = {adapter: memory.choose([1], IDLE, adapter) for adapter in ("x", "y")}
    assert set(homes.values()) == {"a", "b"}
    assert all(
        memory.choose(prompt(seed), {"a": 1, "b": 0}, adapter) == homes[adapter]
        for seed in range(5)
        for adapter in homes
    )
