"""What a rank does between steps. `engine/control.py` calls these methods on every rank, and keeps their order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rayllm.engine.checkpoint import Checkpoint, open_checkpoint
from rayllm.engine.models.parts import leaves
from rayllm.engine.models.reloading import check_same_architecture, reload_model
from rayllm.engine.weights.copier import Copier, DryCopier
from rayllm.engine.weights.formats import open_source
from rayllm.engine.weights.source import Source, Tensors
from rayllm.engine.worker.peers import Peers
from rayllm.engine.worker.shared_weights import SharedWeights, wait_for_writers
from rayllm.engine.worker.state import WorkerState
from rayllm.engine.worker.weight_broadcast import WeightBroadcast
from rayllm.errors import SetupError

Weights = str | dict[str, Tensor] | SharedWeights | WeightBroadcast | None  # None for those that it started with
NO_ROOM = "There is no room on the GPU to stage one layer. Call sleep() before the update, and wake_up() after."


class WorkerControl:
    def __init__(self, state: WorkerState, checkpoint: Checkpoint, peers: Peers) -> None:
        self.state = state
        self.checkpoint = checkpoint
        self.peers = peers
        self.source: Source | None = None  # from `open_weights` to `close_weights`
        self.captured_scales = self.scales()

    def open_weights(self, weights: Weights) -> None:
        self.origin = checkpoint, settings = self.checkpoint, self.state.settings
        if weights is None:
            self.source = open_source(checkpoint, settings, self.state.device)
        elif isinstance(weights, str):
            settings = settings.for_other_weights()
            self.origin = checkpoint, settings = open_checkpoint(weights, settings), settings
            check_same_architecture(self.checkpoint, checkpoint)
            self.source = open_source(checkpoint, settings, self.state.device)
        elif isinstance(weights, dict):
            wait_for_writers(weights.values())
            self.source = Tensors(weights)
        else:
            with explaining_no_memory(NO_ROOM):
                self.source = weights.open(self.peers.index, self.peers.count, self.state.device)

    def check_weights(self) -> None:
        assert self.source
        if stand_in := self.source.for_dry_run():
            self.reload(DryCopier(stand_in, self.state.device, self.state.dtype))

    def write_weights(self) -> None:
        assert self.source
        try:
            self.reload(Copier(self.source, self.state.device, self.state.dtype, self.peers.count))
        finally:
            self.close_weights()  # at once: a stage that has all its layers must not hold up a broadcast
        if self.state.images and self.state.images.store:
            self.state.images.store.forget_features()

    def reload(self, copier: Copier) -> None:
        with explaining_no_memory(NO_ROOM), copier:
            reload_model(self.state.runner.model, copier, *self.origin)

    def close_weights(self) -> None:
        source, self.source = self.source, None
        if source:
            source.close()
            if self.state.device.type == "cuda":
                torch.cuda.synchronize(self.state.device)  # the trainer may now change its tensors

    def scales(self) -> list[Any]:
        return [leaf.value for leaf in leaves(self.state.runner.model) if leaf.is_scale]

    def has_stale_graphs(self) -> bool:
        """A graph holds a scale by value. Only those of an FP8 cache or a static FP8 checkpoint ever change."""
        return self.scales() != self.captured_scales

    def capture_graphs(self) -> None:
        self.state.capture_graphs()
        self.captured_scales = self.scales()

    def sleep(self, keeps_weights: bool) -> None:
        self.state.memory.sleep(keeps_weights)

    def wake_up(self, tag: str) -> None:
        with explaining_no_memory(f"The GPU has no room for the engine's {tag}. Free its memory, then wake_up again."):
            self.state.memory.wake_up(tag)


@contextmanager
def explaining_no_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(advice) from error
