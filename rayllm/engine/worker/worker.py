"""Runs the steps of one rank of a model."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from llguidance import LLTokenizer
from torch import Tensor

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.sampling.constraints import Grammars
from rayllm.engine.sampling.logprobs import score
from rayllm.engine.step import Adapter, Step, StepResult
from rayllm.engine.worker.peers import SOLO, Peers
from rayllm.engine.worker.results import InFlight
from rayllm.engine.worker.slots import Work
from rayllm.engine.worker.state import Rig
from rayllm.errors import SetupError

SCORED_AT_ONCE = 256  # positions of prompts, which bounds the memory of their logits


class Worker:
    """An `Executor`. On a GPU, `submit` only queues work, unless a constraint needs the last tokens.

    With several ranks, all are submitted the same steps, and only the leader samples and is collected.
    """

    @torch.inference_mode()
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineConfig,
        vocabulary: Callable[[], LLTokenizer],
        peers: Peers = SOLO,
    ) -> None:
        self.peers = peers
        self.grammars = Grammars(vocabulary)
        self.in_flight: deque[InFlight] = deque()
        try:
            self.rig = Rig(checkpoint, settings, peers, self.grammars)
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"{checkpoint.name} and its cache do not fit in the GPU's free memory. Use more GPUs, or "
                "lower max_num_batched_tokens, max_num_seqs or num_gpu_blocks_override."
            ) from error
        self.capacity = self.rig.capacity
        self.device = self.rig.device

    @torch.inference_mode()
    def submit(self, step: Step) -> None:
        rig = self.rig
        self.update_tables(step)
        work = rig.slots.take(step)
        hidden = rig.runner.run(work.rows, np.concatenate([work.drawing, work.scoring[0]]))
        if not self.peers.ranks.is_last_stage:
            return
        flight = InFlight(work)
        self.score_prompts(hidden[len(work.drawing) :], flight)
        if len(work.drawing):
            logits = self.logits(hidden[: len(work.drawing)], work.draws.slots[work.draws.row], work)
            outcome = self.sample(logits, flight) if self.peers.leads else self.blank_outcome(work)
            self.peers.ranks.tensor.broadcast(outcome)
            if not self.peers.leads:
                rig.slots.write_outcome(outcome)
        if self.peers.leads:
            flight.done = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
            self.in_flight.append(flight)

    def update_tables(self, step: Step) -> None:
        rig = self.rig
        rig.host_cache.swap(step, rig.runner.cache)
        for slot, digest in step.adapters:
            rig.adapters.install(slot, digest)
        if step.admissions:
            rig.slots.admit(step.admissions)
        if step.admissions and self.peers.leads:
            rig.sampler.admit(step.admissions)
        if step.new_blocks:
            rig.slots.add_blocks(step.new_blocks)
        if rig.drafter:
            rig.drafter.follow(step)

    def logits(self, hidden: Tensor, slots: np.ndarray, work: Work) -> Tensor:
        adapters = upload(self.rig.slots.adapters[slots], np.int32, self.device) if work.rows.adapted else None
        return self.rig.runner.model.logits(hidden, adapters)

    def score_prompts(self, hidden: Tensor, flight: InFlight) -> None:
        for start in range(0, len(hidden), SCORED_AT_ONCE):
            _, slots, positions = flight.work.scoring[:, start : start + SCORED_AT_ONCE]
            logits = self.logits(hidden[start : start + SCORED_AT_ONCE], slots, flight.work)
            tokens = self.rig.slots.tables.tokens[*upload([slots, positions], np.int64, self.device)]
            flight.prompt_scores.append(score(logits, tokens, self.rig.slots.prompt_alternatives[slots]))

    def sample(self, logits: Tensor, flight: InFlight) -> Tensor:
        rig, draws = self.rig, flight.work.draws
        flight.constrained = rig.sampler.constraints.of(draws)
        for earlier in self.in_flight if flight.constrained else ():
            _ = earlier.result  # brings the constraints up to date, while this step's forward pass runs
        sampled = rig.sampler.sample(logits, draws, flight.constrained)
        if rig.drafter and draws.proposals.any():
            rig.drafter.propose(draws)
        outcome = rig.slots.read_outcome(sampled.spans, draws.most_new_tokens)
        flight.outcome = outcome.to("cpu", non_blocking=True)
        flight.scores = sampled.scores
        return outcome

    def blank_outcome(self, work: Work) -> Tensor:
        shape = len(work.draws.slots), 3 + work.draws.most_new_tokens
        return torch.empty(shape, dtype=torch.int32, device=self.device)

    @torch.inference_mode()
    def adopt(self, outcome: list[list[int]]) -> None:
        """Takes in what the leader has sampled. The stages before its own need this."""
        self.rig.slots.write_outcome(upload(outcome, np.int32, self.device))

    def collect(self) -> StepResult:
        return self.in_flight.popleft().result

    def drain(self) -> None:
        self.in_flight.clear()

    def compile_grammar(self, grammar: str) -> None:
        self.grammars.compiled(grammar)

    def load_adapter(self, adapter: Adapter) -> None:
        self.rig.adapters.load(adapter)

    def drop_adapter(self, digest: str) -> None:
        self.rig.adapters.drop(digest)

    def close(self) -> None:
        """Gives the device's memory back."""
        self.drain()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        del self.rig
        torch.cuda.empty_cache()
