"""A request for a vector, which is one sequence that ends with its prompt."""

from rayllm.engine.outputs.sequence_group import SequenceGroup
from rayllm.engine.request import Delta, SequenceUpdate


class PoolingGroup(SequenceGroup[None]):
    def start(self) -> None:
        self.launch(None, [])

    def process(self, update: SequenceUpdate) -> list[Delta]:
        self.retire(update.id, still_runs=False)
        delta = Delta(self.request.id, 0, "", [], "stop", cached_tokens=update.cached_tokens, pooled=update.pooled)
        delta.queued_s = update.queued_s
        return [delta]
