"""What a worker asks of a source of drafts."""

from typing import Protocol

from rayllm.engine.sampling.metadata import SamplingMetadata
from rayllm.engine.step import Step


class Drafter(Protocol):
    def follow(self, step: Step) -> None:
        """Hears of every step, before its proposals are asked for."""

    def propose(self, metadata: SamplingMetadata) -> None:
        """Writes each row's proposals into its slot, after the token that was just sampled."""
