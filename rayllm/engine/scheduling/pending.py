"""Where a sequence waits for its adapter, its images, its grammar or a slow mask, so that no step has to."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from rayllm.engine.request import SequenceRequest
from rayllm.engine.scheduling.grammar_queue import GrammarQueue
from rayllm.engine.scheduling.image_queue import ImageQueue
from rayllm.engine.scheduling.sequence import Sequence
from rayllm.engine.step import Adapter, Executor
from rayllm.errors import RequestError

logger = logging.getLogger("rayllm")


@dataclass(slots=True)
class Pending:
    request: SequenceRequest
    jobs: list[Future[None]]
    suspended: Sequence | None = None  # if it has run before
    needs_grammar: bool = False  # that comes after the images, or each might wait for the other's budget

    @property
    def failure(self) -> str | None:
        error = next(filter(None, (job.exception() for job in self.jobs)), None)
        if error is None or isinstance(error, RequestError):
            return str(error) if error else None
        # Whatever a file or a library raises, the work was for this request alone.
        logger.error("An adapter, an image or a grammar failed to load", exc_info=error)
        return f"The request's adapter, image or grammar failed to load: {error!r}"


class PendingRequests:
    def __init__(self, executor: Executor, max_idle_adapters: int) -> None:
        self.executor = executor
        self.max_idle_adapters = max_idle_adapters
        self.waiting: dict[int, Pending] = {}
        self.woken: SimpleQueue[int] = SimpleQueue()  # the ids of those that have had a job end
        self.loads: OrderedDict[str, Future[None]] = OrderedDict()  # by digest, least recently used first
        self.loader = ThreadPoolExecutor(1, "adapters")  # one, so that loads and drops keep their order
        self.grammars = GrammarQueue(lambda text: executor.compile_grammar(text), executor.capacity.max_num_seqs)
        self.images = ImageQueue(executor)

    def enter(self, request: SequenceRequest, adapters_in_use: Callable[[], set[str]]) -> None:
        jobs = [self.load(request.adapter, adapters_in_use)] if request.adapter else []
        if request.media:
            self.hold(Pending(request, [*jobs, self.images.add(request)], needs_grammar=bool(request.grammar)))
        else:
            self.hold(Pending(request, [*jobs, self.grammars.add(request)] if request.grammar else jobs))

    def suspend(self, sequence: Sequence) -> None:
        self.hold(Pending(sequence.request, [self.grammars.prepare(sequence.request, sequence.tokens)], sequence))

    def hold(self, pending: Pending) -> None:
        sequence_id, woken = pending.request.id, self.woken
        self.waiting[sequence_id] = pending
        for job in pending.jobs:
            job.add_done_callback(lambda _: woken.put(sequence_id))

    def forget(self, sequence_id: int) -> None:
        """For a sequence that has ended, here or in the scheduler."""
        self.waiting.pop(sequence_id, None)
        self.grammars.release(sequence_id)
        self.images.release(sequence_id)

    def clear(self) -> None:
        for sequence_id in [*self.waiting, *self.grammars.entries, *self.images.entries]:
            self.forget(sequence_id)

    def load(self, adapter: Adapter, adapters_in_use: Callable[[], set[str]]) -> Future[None]:
        job = self.loads.get(adapter.digest)
        if job is None or (job.done() and job.exception()):
            self.drop_idle_adapters(adapters_in_use() | {adapter.digest})
            job = self.loads[adapter.digest] = self.loader.submit(self.executor.load_adapter, adapter)
        self.loads.move_to_end(adapter.digest)
        return job

    def drop_idle_adapters(self, in_use: set[str]) -> None:
        used = in_use | {one.request.adapter.digest for one in self.waiting.values() if one.request.adapter}
        idle = [digest for digest in self.loads if digest not in used]
        for digest in idle[: max(len(idle) - self.max_idle_adapters, 0)]:
            del self.loads[digest]
            self.loader.submit(self.executor.drop_adapter, digest)

    def release(self, timeout_s: float) -> Iterator[Pending]:
        """Gives the sequences whose wait is over. If there are none, it waits so long for one."""
        self.grammars.start_jobs()
        self.images.start_jobs()
        woken = []
        with suppress(Empty):
            woken.append(self.woken.get(timeout=timeout_s))
            while True:
                woken.append(self.woken.get_nowait())
        for sequence_id in sorted(woken):
            if (pending := self.waiting.get(sequence_id)) and all(job.done() for job in pending.jobs):
                if pending.needs_grammar and not any(job.exception() for job in pending.jobs):
                    self.hold(Pending(pending.request, [self.grammars.add(pending.request)]))
                else:
                    yield self.waiting.pop(sequence_id)
