"""From the settings to one rank's `DraftHead`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Protocol

import torch

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.drafting.heads.eagle3 import Eagle3
from rayllm.engine.drafting.heads.model import DraftHead
from rayllm.engine.drafting.heads.mtp import Mtp
from rayllm.engine.layers.ranks import Ranks
from rayllm.engine.models.architecture import Architecture
from rayllm.engine.models.builders.decoder import DecoderBuilder
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.loader import make_loader
from rayllm.engine.models.quantization import Quantization, find_quantization
from rayllm.engine.models.registry import describe
from rayllm.engine.models.shard import Shard
from rayllm.engine.weights.copier import Copier
from rayllm.engine.weights.formats import open_source
from rayllm.errors import SetupError


class HeadDescription(Protocol):
    """What is known of a head before its weights are read."""

    @property
    def checkpoint(self) -> Checkpoint: ...

    @property
    def settings(self) -> EngineConfig:
        """That it loads by."""

    @property
    def model(self) -> Architecture:
        """Of its own layers."""

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """See `AuxHiddenStates`."""

    def build(self, builder: DecoderBuilder, target: Decoder) -> DraftHead: ...


@contextmanager
def blaming_head(name: str | None) -> Iterator[None]:
    """Errors speak of "config.json" and "the checkpoint", which would seem to be the target's."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"Cannot draft with {name}: {error}") from error


def find_head(checkpoint: Checkpoint, settings: EngineConfig) -> HeadDescription | None:
    if not (settings.draft_head and (name := settings.speculative_model)):
        return None
    target, is_mtp = describe(checkpoint), settings.draft_head == "mtp"
    with blaming_head(checkpoint.name if is_mtp else name):
        if is_mtp:
            return Mtp.open(checkpoint, target, settings)
        return Eagle3.open(name, target, checkpoint.max_model_len, settings)


def shard_head(head: HeadDescription, ranks: Ranks) -> Shard:
    """The ranks of the last stage split it as they split their own layers."""
    with blaming_head(head.checkpoint.name):
        return Shard(head.model, Ranks(ranks.tensor))


def load_head(head: HeadDescription, target: Decoder, device: torch.device, dtype: torch.dtype) -> DraftHead:
    with blaming_head(head.checkpoint.name):
        quantization = find_quantization(head.checkpoint, head.settings)
        source = open_source(head.checkpoint, head.settings, device)
        with closing(source), Copier(source, device, dtype, target.shard.ranks.tensor.size) as copier:
            return build_head(head, target, copier, quantization)


def build_head(head: HeadDescription, target: Decoder, copier: Copier, quantization: Quantization) -> DraftHead:
    loader = make_loader(shard_head(head, target.shard.ranks), copier, quantization, head.settings)
    built = head.build(DecoderBuilder(loader, head.checkpoint, head.settings), target)
    loader.inventory.check_all_taken()
    return built
