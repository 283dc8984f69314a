"""Prefix-aware routing with no state: rendezvous hashing under a load bound, so ingresses agree without talking."""

from array import array
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from rayllm.deployments.ingress.waiting import PriorityDeque
from rayllm.deployments.messages import GenerateCall
from rayllm.engine.request import Request

SHORTEST_PREFIX = 64
PREFIX_GROWTH = 4
BUSIER_FACTOR, BUSIER_MARGIN = 1.25, 4


def prefix_key(request: Request) -> bytes | None:
    """Hashes the first 64, 256, 1,024 ... tokens: the most that leaves out the prompt's last quarter.

    So prompts that differ near their end agree, a growing conversation seldom moves, and a short
    system prompt that everyone sends does not draw all long prompts to one replica.
    """
    tokens, length = request.prompt_token_ids, SHORTEST_PREFIX
    limit = len(tokens) * 3 // 4
    if length > limit:
        return None
    while length * PREFIX_GROWTH <= limit:
        length *= PREFIX_GROWTH
    namespace = repr((request.params.cache_salt, request.adapter and request.adapter.digest)).encode()
    images = b"".join(item.digest for item in request.media if item.start < length)
    return blake2b(namespace + images + array("I", tokens[:length]).tobytes()).digest()


def within_bound(loads: Mapping[str, int]) -> list[str]:
    bound = min(loads.values()) * BUSIER_FACTOR + BUSIER_MARGIN
    return [replica for replica, load in loads.items() if load <= bound]


def choose(request: Request, loads: Mapping[str, int], eligible: list[str]) -> str:
    """The adapter's replica, else the prefix's, else the least busy."""
    adapter = request.adapter.digest.encode() if request.adapter else None
    if adapter and (home := rendezvous(adapter, list(loads))) in eligible:
        return home
    if key := prefix_key(request) or adapter:
        return rendezvous(key, eligible)
    return min(eligible, key=loads.__getitem__)


def rendezvous(key: bytes, replicas: list[str]) -> str:
    return max(replicas, key=lambda replica: blake2b(key + replica.encode(), digest_size=8).digest())


class PrefixRouter(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Serve queues by arrival, and has no public hook for the order.
        self._pending_requests_to_route = PriorityDeque()
        self._pending_requests_to_fulfill = PriorityDeque()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Gives ranks of replicas. Serve takes the least busy one of the first rank that has room."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve spins while all are full
        call: GenerateCall = pending_request.args[0]
        # A reply that has begun can go on only on the same weights.
        candidates = having(candidate_replicas, "fingerprint", call.fingerprint)
        if len(candidates) == 1:
            return [candidates]
        replicas = {one.replica_id.unique_id: one for one in candidates}
        # A load that is out of date counts as none; choosing that replica makes Serve ask it again.
        loads = {name: self.replica_queue_len_cache.get(one.replica_id) or 0 for name, one in replicas.items()}
        # In a rollout, a call for another version costs a second round, which is worth it only to spread the load.
        eligible = having([replicas[name] for name in within_bound(loads)], "version", call.version)
        chosen = choose(call.requests[0], loads, [one.replica_id.unique_id for one in eligible])
        return [[replicas[chosen]], candidates]


def having(replicas: list[RunningReplica], key: str, value: object) -> list[RunningReplica]:
    """Those with this in their metadata, or all if none has."""
    return [one for one in replicas if one.replica_metadata.get(key) == value] or replicas
