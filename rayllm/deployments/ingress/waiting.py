"""The order in which requests wait for a replica."""

from bisect import bisect
from collections import deque
from typing import SupportsIndex

from ray.serve.request_router import PendingRequest

from rayllm.deployments.messages import GenerateCall

SHORTEST_PRUNED = 64


class PriorityDeque(deque[PendingRequest]):
    """Stands in for a deque of Serve's router. Wherever Serve puts a request, it goes by priority, then arrival."""

    prune_at = SHORTEST_PRUNED

    def append(self, pending: PendingRequest) -> None:
        if len(self) >= self.prune_at:
            self.prune()
        super().insert(bisect(self, order(pending), key=order), pending)

    def insert(self, index: SupportsIndex, pending: PendingRequest) -> None:
        self.append(pending)

    def prune(self) -> None:
        """Serve drops a cancelled request only at the front, which under load one of low priority never reaches."""
        waiting = [pending for pending in self if not pending.future.done()]
        self.clear()
        self.extend(waiting)
        self.prune_at = max(SHORTEST_PRUNED, 2 * len(waiting))


def order(pending: PendingRequest) -> tuple[int, float]:
    call: GenerateCall = pending.args[0]
    return call.requests[0].priority, pending.created_at
