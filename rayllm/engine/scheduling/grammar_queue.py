"""Gives each sequence with a grammar a matcher of its own, in turn and within a budget of memory."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from queue import PriorityQueue
from typing import Any

from rayllm.engine.request import SequenceRequest
from rayllm.engine.step import Matcher

THREADS = 4
NICENESS = 5  # on Linux each thread has its own, so the step comes first where cores are few
MAX_BYTES = 2 << 30
MAX_BYTES_PER_GRAMMAR = 512 << 20
LARGE_BYTES = 4 << 20  # matchers over this size leave half of MAX_BYTES to the others


def estimate_bytes(grammar: str) -> int:
    """llguidance does not tell. Schemas, choices and literals take up to 200 bytes for each character."""
    return (256 << 10) + 256 * len(grammar)


@dataclass(slots=True)
class Entry:
    grammar: str
    request: SequenceRequest
    compiled: Future[None]
    holds_budget: bool = False
    is_released: bool = False


class GrammarQueue:
    def __init__(self, compile_grammar: Callable[[str], Matcher], max_num_seqs: int) -> None:
        self.compile_grammar = compile_grammar
        self.max_matchers = 4 * max_num_seqs  # a large batch must not compile far ahead of what runs
        self.entries: dict[int, Entry] = {}  # by sequence id, until the sequence ends
        self.backlogs: dict[str, list[tuple[int, int]]] = {}  # by grammar: a heap of (priority, id)
        self.num_matchers: Counter[str] = Counter()
        self.total_matchers = self.total_bytes = 0
        self.may_start = False
        self.threads = ThreadPoolExecutor(THREADS, "grammars", os.nice, (NICENESS,))
        self.jobs: PriorityQueue[tuple[int, int, Callable[[], Any], Future[None]]] = PriorityQueue()
        self.job_numbers = count()

    def add(self, request: SequenceRequest) -> Future[None]:
        """The future is done once `request.matcher` is ready for the sequence's first token."""
        assert request.grammar
        entry = self.entries[request.id] = Entry(request.grammar, request, Future())
        heappush(self.backlogs.setdefault(request.grammar, []), (request.priority, request.id))
        self.may_start = True
        return entry.compiled

    def prepare(self, request: SequenceRequest, tokens: list[int]) -> Future[None]:
        """Computes the mask that a step could not wait for."""
        generated, done = tokens[request.prompt_length :], Future[None]()
        self.run(lambda: request.matcher.prepare(generated), self.entries[request.id].grammar, done)
        return done

    def start_jobs(self) -> None:
        if not self.may_start:
            return
        self.may_start = False
        for grammar, backlog in list(self.backlogs.items()):
            if self.total_matchers == self.max_matchers:
                return
            while backlog and self.has_room(grammar):
                if entry := self.entries.get(heappop(backlog)[1]):
                    self.start(entry)
            if not backlog:
                del self.backlogs[grammar]

    def has_room(self, grammar: str) -> bool:
        """No grammar, however many sequences it has, can take all of either budget."""
        size, own = estimate_bytes(grammar), self.num_matchers[grammar]
        return not self.total_matchers or (
            self.total_matchers < self.max_matchers
            and own < self.max_matchers // 2
            and own * size < MAX_BYTES_PER_GRAMMAR
            and self.total_bytes + size <= MAX_BYTES // (2 if size > LARGE_BYTES else 1)
        )

    def start(self, entry: Entry) -> None:
        request, compile_grammar = entry.request, self.compile_grammar

        def compile_matcher() -> None:
            if not entry.is_released:
                request.matcher = compile_grammar(entry.grammar)
                request.matcher.prepare(request.tokens[request.prompt_length :])

        entry.holds_budget = True
        self.num_matchers[entry.grammar] += 1
        self.total_matchers += 1
        self.total_bytes += estimate_bytes(entry.grammar)
        self.run(compile_matcher, entry.grammar, entry.compiled)

    def run(self, job: Callable[[], Any], grammar: str, done: Future[None]) -> None:
        """A grammar with few sequences goes first, so that many of a slow one hold up nobody else."""
        self.jobs.put((self.num_matchers[grammar], next(self.job_numbers), job, done))
        self.threads.submit(run_first, self.jobs)

    def release(self, sequence_id: int) -> None:
        if not (entry := self.entries.pop(sequence_id, None)):
            return
        entry.is_released = True
        if entry.request.matcher:
            entry.request.matcher.close()
        if entry.holds_budget:
            self.total_matchers -= 1
            self.total_bytes -= estimate_bytes(entry.grammar)
            self.num_matchers[entry.grammar] -= 1
            if not self.num_matchers[entry.grammar]:
                del self.num_matchers[entry.grammar]
            self.may_start = True


def run_first(jobs: PriorityQueue[tuple[int, int, Callable[[], Any], Future[None]]]) -> None:
    *_, job, done = jobs.get()
    try:
        done.set_result(job())
    except BaseException as error:  # a panic in llguidance is no `Exception`
        done.set_exception(error)
