"""Shares the event loop between the streams and everything else.

A new request needs many passes of the loop. If each pass sent a chunk of every stream, it would wait for them all
many times over.
"""

import asyncio
from itertools import islice
from time import perf_counter

MIN_WOKEN = 4


class Turns:
    """Wakes a few streams in each pass. If other work makes the passes long it wakes more, for half of the time."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.waiting: dict[asyncio.Event, None] = {}  # in order, and each once
        self.woken = 0  # for the next pass
        self.woken_at = self.began_at = 0.0

    def add(self, ready: asyncio.Event) -> None:
        self.waiting[ready] = None
        if not self.woken:
            self.wake(MIN_WOKEN)

    def wake(self, count: int) -> None:
        self.woken, self.woken_at = min(count, len(self.waiting)), perf_counter()
        if not self.woken:
            return
        # The loop runs its callbacks in order, so the streams come between these two.
        self.loop.call_soon(self.begin_turn)
        for ready in list(islice(self.waiting, count)):
            del self.waiting[ready]
            ready.set()
        self.loop.call_soon(self.end_turn)

    def begin_turn(self) -> None:
        self.began_at = perf_counter()

    def end_turn(self) -> None:
        others_s, own_s = self.began_at - self.woken_at, max(perf_counter() - self.began_at, 1e-6)
        self.wake(max(MIN_WOKEN, int(self.woken * others_s / own_s)))
