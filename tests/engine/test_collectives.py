"""The transport between ranks on CPUs, with threads for ranks."""

import pickle
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import zmq

from rayllm import SetupError
from rayllm.engine.worker import collectives
from rayllm.engine.worker.collectives import Nccl, SocketMesh, TensorGroup, load_nccl
from rayllm.sockets import Address, connect, new_socket


class Store:
    def __init__(self):
        self.values = {}

    def set(self, key, value):
        self.values.setdefault(key, Future()).set_result(value)

    def get(self, key):
        return self.values.setdefault(key, Future()).result(60)


def on_ranks(size, work):
    store = Store()
    with ThreadPoolExecutor(size) as pool:
        meshes = list(pool.map(lambda rank: SocketMesh(store, "mesh", rank, size, "127.0.0.1"), range(size)))
        return list(pool.map(work, meshes)), meshes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("size", "rows"), [(2, 3), (3, 3), (3, 6000)])
def test_sums_gathers_and_broadcasts(size, rows, dtype):
    parts = torch.randint(-9, 9, (size, rows, 24), generator=torch.Generator().manual_seed(0)).to(dtype)

    def work(mesh):
        group, copy = TensorGroup(mesh), parts[mesh.rank].clone()
        group.broadcast(copy)
        return group.all_reduce(parts[mesh.rank].clone()), group.all_gather(parts[mesh.rank]), copy

    for total, joined, first in on_ranks(size, work)[0]:
        assert total.equal(parts.sum(0)) and joined.equal(torch.cat(list(parts), -1)) and first.equal(parts[0])


@pytest.mark.parametrize("has_a_key", [False, True])
def test_a_peer_without_the_key_is_dropped_unheard(has_a_key):
    _, (mesh, _) = on_ranks(2, lambda mesh: None)
    url = mesh.incoming[1].getsockopt_string(zmq.LAST_ENDPOINT)
    with new_socket(zmq.PUSH) as stranger, stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as dropped:
        stranger.linger = 0
        connect(stranger, Address(url, zmq.curve_keypair()[0])) if has_a_key else stranger.connect(url)
        if stranger.poll(0, zmq.POLLOUT):
            stranger.send(b"1234", zmq.DONTWAIT)
        assert dropped.poll(30_000) and not mesh.incoming[1].poll(0)
        stranger.disable_monitor()


def test_the_id_that_another_rank_gives_for_nccl_is_not_unpickled(monkeypatch):
    nccl = SimpleNamespace(NcclCommunicator=lambda size, unique_id, rank: unique_id)
    monkeypatch.setattr(collectives, "load_nccl", lambda: nccl)
    (store := Store()).set("group", sent := pickle.dumps("unpickled"))
    assert Nccl(store, "group", 1, 2).communicator == sent


def test_a_missing_nccl_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    with pytest.raises(SetupError, match=r"pip install 'rayllm\[cuda1\d\]' nvidia-nccl"):
        load_nccl()
