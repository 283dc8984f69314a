"""Structured outputs: llguidance's matchers, and the threads that compute their masks while a step runs.

A mask can take llguidance a second. So the step never calls it, and waits for its threads only so long.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from rayllm.engine.rounding import ceil_div
from rayllm.errors import RequestError

MASK_WAIT_S, MASK_WAIT_PER_ROW_S = 0.01, 0.0001
SLOW_MASK_S = 0.01  # of CPU time; after such a mask, a step does not try for the next
RELIEF_S = 0.004  # after this long the threads may all be in slow masks, and another joins them
NICENESS = 10  # where cores are few, slow masks must not starve the step and the streams
ROWS_PER_THREAD = 8
MAX_THREADS = 16  # for one step; more would only queue for the GIL


class Masks(NamedTuple):
    """For the next token, and for the one after each draft that the grammar accepts."""

    bits: list[bytes]
    error: str | None = None  # why the mask after those cannot be computed


class GrammarMatcher:
    """A `step.Matcher`. It is compiled for one sequence alone: llguidance's copies share a lexer, and use it up."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self.lock = threading.Lock()
        # `base` is at the tokens that the host has confirmed. `cursor` runs ahead with the device.
        self.base: LLMatcher | None = LLMatcher(vocabulary, grammar, log_level=0)
        self.cursor: LLMatcher | None = None
        self.followed: list[int] | None = None
        self.num_consumed = 0  # by the cursor
        self.prepared = 0, Masks([])  # the number of tokens in `base`, and the mask after them
        self.is_slow = False

    def prepare(self, generated: list[int]) -> None:
        with self.lock:
            if base := self.base:
                consume(base, generated[self.prepared[0] :])
                began = time.thread_time()
                self.prepared = len(generated), next_masks(base, [])
                self.is_slow = time.thread_time() - began > SLOW_MASK_S
        if error := self.prepared[1].error:
            raise RequestError(error)

    def masks_after(self, generated: list[int], length: int, drafts: list[int]) -> Masks:
        """`generated` only grows. Another list means that the sequence has been admitted again."""
        with self.lock:
            base, cursor = self.base, self.cursor
            if base is None:
                return Masks([], "The sequence has ended.")
            if cursor is None or self.followed is not generated:
                cursor = self.cursor = base.deep_copy()
                self.followed, self.num_consumed = generated, self.prepared[0]
            consume(cursor, generated[self.num_consumed : length])
            self.num_consumed = length
            return next_masks(cursor, drafts)

    def close(self) -> None:
        self.base = self.cursor = None


def consume(matcher: LLMatcher, tokens: list[int]) -> None:
    for token in tokens:  # one at a time, since the call holds the GIL
        matcher.consume_token(token)


def next_masks(matcher: LLMatcher, drafts: list[int]) -> Masks:
    bits = [matcher.compute_bitmask()]
    for draft in drafts:
        if matcher.is_error() or not matcher.try_consume_tokens([draft]):
            break
        bits.append(matcher.compute_bitmask())
    if matcher.is_error():
        return Masks(bits[:-1], f"The grammar cannot be enforced: {matcher.get_error().partition('<state>')[0][:500]}")
    matcher.rollback(len(bits) - 1)
    return Masks(bits)


@dataclass(slots=True)
class MaskJob:
    matcher: GrammarMatcher
    generated: list[int]
    length: int  # of `generated`, when the job was made
    drafts: list[int]
    masks: Masks | None = None


class Grammars:
    def __init__(self, vocabulary: Callable[[], LLTokenizer]) -> None:
        self.vocabulary = vocabulary
        self.threads = ThreadPoolExecutor(64, "masks", os.nice, (NICENESS,))  # a slow mask keeps one
        self.max_threads = max(1, min(len(os.sched_getaffinity(0)) - 1, MAX_THREADS))

    def compile(self, grammar: str) -> GrammarMatcher:
        return GrammarMatcher(self.vocabulary(), grammar)

    def compute(self, jobs: list[MaskJob]) -> None:
        """Fills in the masks that can be had in time. The first of a sequence always can."""
        for job in jobs:
            length, masks = job.matcher.prepared
            if length == job.length and not job.drafts:
                job.masks = masks
        queue = deque(job for job in jobs if job.masks is None and not job.matcher.is_slow)
        deadline = time.monotonic() + MASK_WAIT_S + MASK_WAIT_PER_ROW_S * len(queue)
        starting = min(ceil_div(len(queue), ROWS_PER_THREAD), self.max_threads)
        busy: set[Future[None]] = set()
        while (starting or busy) and (left_s := deadline - time.monotonic()) > 0:
            busy |= {self.threads.submit(work_through, queue) for _ in range(starting)}
            busy = wait(busy, min(left_s, RELIEF_S)).not_done
            starting = bool(queue)
        queue.clear()


def work_through(queue: deque[MaskJob]) -> None:
    with suppress(IndexError):
        while True:
            job = queue.popleft()
            job.masks = job.matcher.masks_after(job.generated, job.length, job.drafts)
