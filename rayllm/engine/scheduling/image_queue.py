"""Decodes the images of waiting sequences beside the steps, in turn and within a budget of memory."""

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from heapq import heappop, heappush

from msgspec.structs import replace

from rayllm.engine.request import SequenceRequest
from rayllm.engine.scheduling.grammar_queue import NICENESS
from rayllm.engine.step import Executor

THREADS = 4
MAX_TOKENS = 1 << 15  # of the images whose sequences have no first token yet; each has up to 50 KB of pixels


@dataclass(slots=True)
class Entry:
    request: SequenceRequest
    done: Future[None] = field(default_factory=Future)
    loaded: list[bytes] = field(default_factory=list)
    budget: int = 0


class ImageQueue:
    """The worker keeps a sequence's images until it ends, since a preemption needs them again."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.entries: dict[int, Entry] = {}  # by sequence id
        self.backlog: list[tuple[int, int]] = []  # a heap of (priority, id)
        self.tokens = 0
        self.dropped: deque[bytes] = deque()  # for the next step to tell the worker of
        self.threads = ThreadPoolExecutor(THREADS, "images", os.nice, (NICENESS,))

    def add(self, request: SequenceRequest) -> Future[None]:
        self.entries[request.id] = Entry(request)
        heappush(self.backlog, (request.priority, request.id))
        return self.entries[request.id].done

    def start_jobs(self) -> None:
        while self.backlog and self.tokens < MAX_TOKENS:
            if entry := self.entries.get(heappop(self.backlog)[1]):
                entry.budget = sum(item.num_tokens for item in entry.request.media)
                self.tokens += entry.budget
                self.threads.submit(self.load, entry)

    def load(self, entry: Entry) -> None:
        request = entry.request
        try:
            for item in request.media:
                if request.id in self.entries:
                    self.executor.load_image(item)
                    entry.loaded.append(item.digest)
            request.media = [replace(item, data=b"") for item in request.media]
            entry.done.set_result(None)
        except Exception as error:
            entry.done.set_exception(error)

    def end_prefill(self, sequence_id: int) -> None:
        if entry := self.entries.get(sequence_id):
            self.tokens -= entry.budget
            entry.budget = 0

    def release(self, sequence_id: int) -> None:
        self.end_prefill(sequence_id)
        if entry := self.entries.pop(sequence_id, None):
            entry.done.add_done_callback(lambda _: self.dropped.extend(entry.loaded))

    def take_dropped(self) -> list[bytes]:
        return [self.dropped.popleft() for _ in range(len(self.dropped))]
