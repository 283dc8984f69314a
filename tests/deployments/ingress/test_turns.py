"""Many streams on one event loop, whose clock only their work and the test's move."""

import asyncio
from collections import Counter
from math import inf
from types import SimpleNamespace

import pytest
import uvloop

from rayllm.deployments.ingress import turns
from rayllm.deployments.ingress.pacing import Inbox, Pacer
from rayllm.deployments.messages import StreamFrame
from rayllm.engine.request import Delta

STREAMS, CHUNK_S = 200, 2**-13

pytestmark = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(turns, "perf_counter", lambda: clock.now)
    return clock


class Streams:
    def __init__(self, clock):
        self.clock, self.turns, self.pacer = clock, turns.Turns(), Pacer(inf)
        self.inboxes, self.tasks, self.sent = [], [], []

    async def start(self, count):
        """Returns once each has sent its first chunk."""
        new = [Inbox(self.turns) for _ in range(count)]
        self.inboxes += new
        self.tasks += [asyncio.create_task(self.send(inbox)) for inbox in new]
        await asyncio.sleep(0)
        self.step(new)
        await self.one_pass()

    async def send(self, inbox):
        async for (delta,) in self.pacer.chunks(inbox, streamed=True):
            self.clock.now += CHUNK_S
            self.sent.append((inbox, delta.token_ids))

    def step(self, inboxes=None, last=False):
        for inbox in inboxes or self.inboxes:
            inbox.put(StreamFrame(0, inbox.frames, 1, Delta("a", 0, "", [inbox.frames]), last))

    async def one_pass(self, other_work_s=0.0):
        """Gives the chunks that it sent."""
        before = len(self.sent)
        self.clock.now += other_work_s
        await asyncio.sleep(0)
        return self.sent[before:]


def test_a_pass_sends_few_chunks_and_every_stream_has_its_turn(run, clock):
    async def main():
        streams = Streams(clock)
        await streams.start(STREAMS)
        passes = []
        for _ in range(3 * STREAMS // turns.MIN_WOKEN):
            streams.step()
            passes.append(await streams.one_pass())
        assert {len(chunks) for chunks in passes} == {turns.MIN_WOKEN} | {len(passes[0])}
        assert len(passes[0]) <= turns.MIN_WOKEN
        assert set(Counter(inbox for chunks in passes for inbox, _ in chunks).values()) <= {2, 3}

        streams.step(last=True)
        await asyncio.gather(*streams.tasks)
        for inbox in streams.inboxes:
            tokens = [token for own, chunk in streams.sent if own is inbox for token in chunk]
            assert tokens == list(range(inbox.frames))

    run(main())


def test_a_first_and_a_last_chunk_wait_for_no_turn(run, clock):
    async def main():
        streams = Streams(clock)
        await streams.start(STREAMS)
        streams.step()
        await streams.start(1)
        assert (streams.inboxes[-1], [0]) in streams.sent
        streams.step([streams.inboxes[-2]], last=True)
        assert (streams.inboxes[-2], [1, 2]) in await streams.one_pass()

    run(main())


def test_streams_keep_half_the_time_beside_a_flood_of_other_work(run, clock):
    async def main():
        streams = Streams(clock)
        await streams.start(STREAMS)
        for _ in range(10):
            streams.step()
            chunks = await streams.one_pass(other_work_s=50 * CHUNK_S)
        assert len(chunks) == 50

    run(main())


def test_a_cancelled_stream_holds_up_no_other(run, clock):
    async def main():
        streams = Streams(clock)
        await streams.start(STREAMS)
        streams.step()
        for task in streams.tasks[:-1]:
            task.cancel()
        for _ in range(STREAMS):
            await streams.one_pass()
        assert streams.sent[-1] == (streams.inboxes[-1], [1]) and not streams.turns.waiting

    run(main())
