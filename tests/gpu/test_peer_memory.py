"""The custom all-reduce between processes that share one card."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from rayllm.config import EngineConfig
from rayllm.engine.layers.ranks import Partial
from rayllm.engine.ops.elementwise.norm import Norm
from rayllm.engine.worker import peer_memory
from rayllm.engine.worker.collectives import TensorGroup
from rayllm.engine.worker.peers import meet_peers

pytestmark = pytest.mark.gpu
RANKS = 3


class Store:
    def __init__(self, values):
        self.values = values

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        while key not in self.values:
            time.sleep(0.01)
        return self.values[key]


def run_rank(rank, store):
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    group = meet_peers(store, rank, "127.0.0.1", EngineConfig(tensor_parallel_size=RANKS)).ranks.tensor
    assert group.custom
    torch.manual_seed(rank)
    x = torch.zeros(5, 4096, dtype=torch.bfloat16, device="cuda")
    norm = Norm(torch.ones_like(x[0]), None, 1e-5, False)

    def layer(group):
        residual = torch.ones_like(x)
        return Partial(group.all_reduce(x.clone()), group).normalize(norm, residual), residual

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        results = layer(group)
    for _ in range(4):
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, results, layer(TensorGroup(group.transport))))

    if rank == 1:  # as if its writes went astray
        peer_memory.ordered_sum = lambda parts: parts[0]
    return peer_memory.open_custom_all_reduce(store, "again", group.transport)


def test_in_a_graph_it_gives_the_bits_of_nccl_and_all_stand_down_if_one_disagrees():
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(RANKS, context) as ranks:
        assert [*ranks.map(run_rank, range(RANKS), [Store(manager.dict())] * RANKS)] == [None] * RANKS
