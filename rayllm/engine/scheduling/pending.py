"""Where a sequence waits while its adapter loads and its grammar compiles, so that no step has to."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from rayllm.engine.request import SequenceRequest
from rayllm.engine.step import Adapter, Executor
from rayllm.errors import RequestError

logger = logging.getLogger("rayllm")

GRAMMAR_THREADS = 4


class PendingRequests:
    def __init__(self, executor: Executor, max_idle_adapters: int) -> None:
        self.max_idle_adapters = max_idle_adapters
        self.executor = executor
        self.waiting: dict[int, tuple[SequenceRequest, list[Future[None]]]] = {}
        self.loads: OrderedDict[str, Future[None]] = OrderedDict()  # by digest, least recently used first
        self.loader = ThreadPoolExecutor(1, "adapters")  # one, so that loads and drops keep their order
        self.compiler = ThreadPoolExecutor(GRAMMAR_THREADS, "grammars")

    def enter(self, request: SequenceRequest, adapters_in_use: Callable[[], set[str]]) -> None:
        jobs: list[Future[None]] = []
        self.waiting[request.id] = request, jobs
        if request.adapter:
            jobs.append(self.load(request.adapter, adapters_in_use))
        if request.grammar:
            jobs.append(self.compiler.submit(self.executor.compile_grammar, request.grammar))

    def load(self, adapter: Adapter, adapters_in_use: Callable[[], set[str]]) -> Future[None]:
        job = self.loads.get(adapter.digest)
        if job is None or (job.done() and job.exception()):
            self.drop_idle_adapters(adapters_in_use())
            job = self.loads[adapter.digest] = self.loader.submit(self.executor.load_adapter, adapter)
        self.loads.move_to_end(adapter.digest)
        return job

    def drop_idle_adapters(self, in_use: set[str]) -> None:
        used = in_use | {one.adapter.digest for one, _ in self.waiting.values() if one.adapter}
        idle = [digest for digest in self.loads if digest not in used]
        for digest in idle[: max(len(idle) - self.max_idle_adapters, 0)]:
            del self.loads[digest]
            self.loader.submit(self.executor.drop_adapter, digest)

    def release(self, patience_s: float) -> list[tuple[SequenceRequest, str | None]]:
        """Gives the sequences whose wait is over, each with the reason if it has failed."""
        if patience_s:
            pending = [job for _, jobs in self.waiting.values() for job in jobs]
            wait(pending, patience_s, FIRST_COMPLETED)
        ready = [entry for entry in self.waiting.values() if all(job.done() for job in entry[1])]
        for request, _ in ready:
            del self.waiting[request.id]
        return [(request, failure(jobs)) for request, jobs in ready]


def failure(jobs: list[Future[None]]) -> str | None:
    error = next(filter(None, (job.exception() for job in jobs)), None)
    if error is None or isinstance(error, RequestError):
        return str(error) if error else None
    # Whatever a file or a library raises, the work was for this request alone.
    logger.error("An adapter or a grammar failed to load", exc_info=error)
    return f"The request's adapter or grammar failed to load: {error!r}"
