"""Several ranks of a model as threads in lockstep, which costs a fraction of what Ray's actors do."""

from concurrent.futures import ThreadPoolExecutor, wait

from msgspec import msgpack

from rayllm.engine.core import EngineCore
from rayllm.engine.step import Step
from rayllm.engine.worker.peers import meet_peers
from rayllm.engine.worker.worker import Worker
from tests.engine.test_collectives import Store


class ThreadedRanks:
    """An `Executor`."""

    def __init__(self, checkpoint, settings):
        store, self.threads = Store(), ThreadPoolExecutor(settings.ranks)

        def start(index):
            return Worker(checkpoint, settings, None, meet_peers(store, index, "127.0.0.1", settings))

        self.workers = [*self.threads.map(start, range(settings.ranks))]
        self.driver = next(worker for worker in self.workers if worker.peers.is_driver)
        self.capacity = self.driver.capacity
        self.results = []

    def submit(self, step):
        sent = msgpack.decode(msgpack.encode(step), type=Step)
        list(self.threads.map(lambda worker: worker.submit(sent), self.workers))
        result, outcome = self.driver.collect_with_outcome()
        self.results.append(result)
        for worker in self.workers:
            if outcome and not worker.peers.ranks.is_last_stage:
                worker.adopt(outcome)

    def collect(self):
        return self.results.pop(0)

    def collective_rpc(self, method, *arguments):
        calls = [self.threads.submit(worker.collective_rpc, method, *arguments) for worker in self.workers]
        wait(calls)
        return [call.result()[0] for call in calls]

    def load_adapter(self, adapter):
        for worker in self.workers:
            worker.load_adapter(adapter)

    def load_image(self, item):
        for worker in self.workers:
            worker.load_image(item)


def split_into_ranks(llm):
    """Has two stages of two ranks each take over from its one worker."""
    engine, layout = llm.llm_engine, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    settings = engine.settings.model_copy(update=layout | {"max_parallel_loading_workers": 1})
    engine.core.__dict__ = vars(EngineCore(ThreadedRanks(engine.input_processor.checkpoint, settings), settings))
