"""The sequences that wait for a slot, by priority and then by arrival."""

from collections.abc import Callable, ValuesView
from heapq import heappop, heappush

from rayllm.engine.scheduling.sequence import Sequence
from rayllm.engine.step import Adapter


class WaitingQueue:
    """A heap for each adapter, so that those whose adapter has no room are passed at no cost."""

    def __init__(self) -> None:
        self.by_id: dict[int, Sequence] = {}
        self.heaps: dict[Adapter | None, list[tuple[tuple[int, int], int]]] = {}  # may hold ids that have left

    def __len__(self) -> int:
        return len(self.by_id)

    def values(self) -> ValuesView[Sequence]:
        return self.by_id.values()

    def add(self, sequence: Sequence) -> None:
        self.by_id[sequence.id] = sequence
        heappush(self.heaps.setdefault(sequence.request.adapter, []), (sequence.order, sequence.id))

    def remove(self, sequence_id: int) -> None:
        if sequence := self.by_id.pop(sequence_id, None):
            heap = self.heaps[sequence.request.adapter]
            while heap and heap[0][1] not in self.by_id:
                heappop(heap)
            if not heap:
                del self.heaps[sequence.request.adapter]

    def first(self, has_room: Callable[[Adapter | None], bool] = lambda adapter: True) -> Sequence | None:
        heads = (self.by_id[sequence_id] for _, sequence_id in sorted(heap[0] for heap in self.heaps.values()))
        return next((sequence for sequence in heads if has_room(sequence.request.adapter)), None)
