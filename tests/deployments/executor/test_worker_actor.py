"""How a rank chooses its GPU, and what it does before it serves. Ray's context is played, and so is CUDA."""

import os
from types import SimpleNamespace

import pytest
import ray
import torch

from rayllm.config import EngineConfig
from rayllm.deployments.executor.worker_actor import WorkerActor
from rayllm.deployments.executor.worker_group import gpus_on
from rayllm.engine.inputs.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("places", "visible", "device", "is_shared"),
    [
        ([("a", ["5"]), ("a", ["2"]), ("b", ["0"]), ("b", ["1"])], "5,2", 1, False),
        ([("b", ["0"]), ("a", ["3"])], "3", 0, False),
        ([("a", ["4"]), ("a", ["4"])], "4", 0, True),
    ],
)
def test_rank_1_sees_the_gpus_of_its_node_and_takes_its_own(monkeypatch, places, visible, device, is_shared):
    node, gpus = places[1]
    context = SimpleNamespace(get_node_id=lambda: node, get_accelerator_ids=lambda: {"GPU": gpus})
    chosen = []
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5"})  # as if Ray had left it alone
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    actor = WorkerActor(1, EngineConfig())
    actor.init_device(torch.get_num_threads(), gpus_on(node, places))
    actor.init_distributed(driver=None)
    assert (os.environ["CUDA_VISIBLE_DEVICES"], chosen, "NCCL_HOSTID" in os.environ) == (visible, [device], is_shared)


def test_the_driver_indexes_its_vocabulary_before_the_first_grammar(tiny, monkeypatch):
    context = SimpleNamespace(get_node_id=lambda: "a", get_accelerator_ids=lambda: {"GPU": []})
    built = []
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(Vocabulary, "build", lambda self: built.append(self))
    actor = WorkerActor(0, EngineConfig(device="cpu", max_model_len=32, num_gpu_blocks_override=4))
    actor.init_distributed(driver=None)
    actor.load_model(tiny)
    assert built
