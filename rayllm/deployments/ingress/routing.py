"""Sends a call to the replica that probably holds its prefix or its adapter, unless that is far busier."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from itertools import takewhile
from typing import Generic, TypeVar

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

PIECE_TOKENS = 64
REMEMBERED_PIECES = 16_384  # for each replica: a million tokens, more than most caches hold
# A short match, such as a system prompt that everyone sends, should not draw all traffic to one replica.
LEAST_SHARE = 0.25
BUSIER_FACTOR, BUSIER_MARGIN = 1.25, 4

Replica = TypeVar("Replica", bound=Hashable)


def prefix_keys(tokens: Sequence[int], root: int) -> list[int]:
    """One key for each whole piece of a prompt, which stands for all tokens up to the piece's end."""
    keys, key = [], root
    for end in range(PIECE_TOKENS, len(tokens) + 1, PIECE_TOKENS):
        key = hash((key, *tokens[end - PIECE_TOKENS : end]))
        keys.append(key)
    return keys


class PrefixMemory(Generic[Replica]):
    """The prefixes lately sent to each replica."""

    def __init__(self) -> None:
        # In the order in which the replicas last got a new prefix, so that ties go round.
        self.held: dict[Replica, OrderedDict[int, None]] = {}

    def choose(self, tokens: Sequence[int], loads: Mapping[Replica, int], adapter: str | None = None) -> Replica:
        if self.held.keys() != loads.keys():
            kept = {replica: frames for replica, frames in self.held.items() if replica in loads}
            self.held = {replica: OrderedDict() for replica in loads if replica not in kept} | kept
        root = hash(adapter)
        keys = prefix_keys(tokens, root)
        busy = min(loads.values()) * BUSIER_FACTOR + BUSIER_MARGIN
        matches = {replica: self.match(replica, keys) for replica in self.held if loads[replica] <= busy}
        lacking = {replica for replica in matches if adapter and root not in self.held[replica]}
        chosen = min(matches, key=lambda replica: (-matches[replica], replica in lacking, loads[replica]))
        if not matches[chosen]:
            self.held[chosen] = self.held.pop(chosen)
        self.remember(chosen, [root, *keys])
        return chosen

    def match(self, replica: Replica, keys: list[int]) -> int:
        length = sum(1 for _ in takewhile(self.held[replica].__contains__, keys))
        return length if length >= LEAST_SHARE * len(keys) else 0

    def remember(self, replica: Replica, keys: list[int]) -> None:
        frames = self.held[replica]
        for key in reversed(keys):  # so that a prefix is forgotten from its end
            frames[key] = None
            frames.move_to_end(key)
        while len(frames) > REMEMBERED_PIECES:
            frames.popitem(last=False)


class PrefixRouter(RequestRouter):
    def initialize_state(self) -> None:  # type: ignore[override]
        self.memory: PrefixMemory[ReplicaID] = PrefixMemory()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Gives ranks of replicas. Serve takes the least busy one of the first rank that has room."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve spins while all are full
        if len(candidate_replicas) == 1:
            return [candidate_replicas]
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        # A load that is out of date counts as none; choosing that replica makes Serve ask it again.
        loads = {replica: self.replica_queue_len_cache.get(replica) or 0 for replica in replicas}
        request = pending_request.args[0].requests[0]
        chosen = self.memory.choose(request.prompt_token_ids, loads, request.adapter and request.adapter.digest)
        return [[replicas[chosen]], candidate_replicas]
