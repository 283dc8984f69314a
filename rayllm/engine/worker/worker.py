"""Runs the steps of one rank of a model."""

import gc
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llguidance import LLTokenizer
from torch import Tensor

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.sampling.grammars import Grammars
from rayllm.engine.sampling.logprobs import gather
from rayllm.engine.step import Adapter, Matcher, MediaItem, Step, StepResult
from rayllm.engine.worker.control import WorkerControl
from rayllm.engine.worker.peers import SOLO, Peers
from rayllm.engine.worker.pooling import PoolingInFlight
from rayllm.engine.worker.results import InFlight
from rayllm.engine.worker.slots import StepInputs
from rayllm.engine.worker.state import WorkerState
from rayllm.errors import SetupError

LOGPROB_ROWS = 256  # positions of prompts at once, which bounds the memory of their logits


class Worker:
    """An `Executor`. On a GPU, `submit` only queues work, unless a constraint needs the last tokens.

    With several ranks, all are submitted the same steps, and only the driver samples and is collected.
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
        self.in_flight: deque[InFlight | PoolingInFlight] = deque()
        try:
            self.state = WorkerState(checkpoint, settings, peers, self.grammars)
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"{checkpoint.name} and its cache do not fit in the GPU's free memory. Use more GPUs, or "
                "lower max_num_batched_tokens, max_num_seqs or num_gpu_blocks_override."
            ) from error
        self.capacity = self.state.capacity
        self.device = self.state.device
        self.control = WorkerControl(self.state, checkpoint, peers)

    @torch.inference_mode()
    def submit(self, step: Step) -> None:
        state = self.state
        self.update_tables(step)
        if state.pooling:
            pooled = state.pooling.run(step)
            self.in_flight.extend([pooled] if self.peers.is_driver else [])
            return
        inputs = state.slots.inputs_of(step)
        wanted = np.concatenate([inputs.logits_indices, inputs.prompt_indices[0]])
        hidden = state.runner.run(
            inputs.rows, wanted, state.images.inputs_of(step, inputs.rows) if state.images else None
        )
        if not self.peers.ranks.is_last_stage:
            return
        flight = InFlight(inputs)
        self.compute_prompt_logprobs(hidden[len(inputs.logits_indices) :], flight)
        outcome = None
        if len(inputs.logits_indices):
            logits = self.logits(
                hidden[: len(inputs.logits_indices)], inputs.sampling.slots[inputs.sampling.row], inputs
            )
            outcome = self.sample(logits, flight) if self.peers.is_driver else self.blank_outcome(inputs)
            self.peers.ranks.tensor.broadcast(outcome)
            if not self.peers.is_driver:
                state.slots.write_outcome(outcome)
        if state.head_runner:
            state.head_runner.run(inputs, outcome)
        if self.peers.is_driver:
            if outcome is not None and state.head_runner and inputs.sampling.proposals.any():
                outcome = state.slots.with_proposals(outcome)
            flight.outcome = None if outcome is None else outcome.to("cpu", non_blocking=True)
            flight.done = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
            self.in_flight.append(flight)

    def update_tables(self, step: Step) -> None:
        state = self.state
        if step.copies:
            state.pool.copy(step.copies)
        for slot, digest in step.adapters:
            state.adapters.install(slot, digest)
        state.slots.update(step)
        if state.images:
            state.images.update(step)
        if step.admissions and self.peers.is_driver and not state.pooling:
            state.sampler.admit(step.admissions)
        if state.drafter:
            state.drafter.follow(step)
        if state.head_runner:
            state.head_runner.catch_up()

    def logits(self, hidden: Tensor, slots: np.ndarray, inputs: StepInputs) -> Tensor:
        adapters = upload(self.state.slots.adapters[slots], np.int32, self.device) if inputs.rows.adapted else None
        return self.state.runner.model.logits(hidden, adapters)

    def compute_prompt_logprobs(self, hidden: Tensor, flight: InFlight) -> None:
        for start in range(0, len(hidden), LOGPROB_ROWS):
            _, slots, positions = flight.inputs.prompt_indices[:, start : start + LOGPROB_ROWS]
            logits = self.logits(hidden[start : start + LOGPROB_ROWS], slots, flight.inputs)
            tokens = self.state.slots.tables.tokens[*upload([slots, positions], np.int64, self.device)]
            flight.prompt_logprobs.append(gather(logits, tokens, self.state.slots.prompt_alternatives[slots]))

    def sample(self, logits: Tensor, flight: InFlight) -> Tensor:
        state, sampling = self.state, flight.inputs.sampling
        flight.constrained = state.sampler.constraints.of(sampling)
        for earlier in self.in_flight if flight.constrained else ():
            _ = earlier.result  # brings the constraints up to date, while this step's forward pass runs
        sampled = state.sampler.sample(logits, sampling, flight.constrained)
        flight.logprobs = sampled.logprobs
        if state.drafter and sampling.proposals.any():
            state.drafter.propose(sampling)
            return state.slots.with_proposals(sampled.outcome)
        return sampled.outcome

    def blank_outcome(self, inputs: StepInputs) -> Tensor:
        shape = len(inputs.sampling.slots), 3 + inputs.sampling.max_new_tokens
        return torch.empty(shape, dtype=torch.int32, device=self.device)

    @torch.inference_mode()
    def adopt(self, outcome: list[list[int]]) -> None:
        """Takes in what the driver has sampled. The stages before its own need this."""
        self.state.slots.write_outcome(upload(outcome, np.int32, self.device))

    def collect(self) -> StepResult:
        return self.in_flight.popleft().result

    def collect_with_outcome(self) -> tuple[StepResult, list[list[int]]]:
        """Also gives the rows that earlier pipeline stages must `adopt`. Each begins with its slot."""
        flight = self.in_flight.popleft()
        result = flight.result  # waits for the device, which writes the outcome
        return result, [] if flight.outcome is None else flight.outcome.tolist()

    def drain(self) -> None:
        self.in_flight.clear()

    @torch.inference_mode()
    def collective_rpc(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(self.control, method)(*arguments)]

    def compile_grammar(self, grammar: str) -> Matcher:
        return self.grammars.compile(grammar)

    def load_adapter(self, adapter: Adapter) -> None:
        self.state.adapters.load(adapter)

    def load_image(self, item: MediaItem) -> None:
        if self.state.images and self.state.images.store:
            self.state.images.store.load(item)

    def drop_adapter(self, digest: str) -> None:
        self.state.adapters.drop(digest)

    def close(self) -> None:
        """Gives the device's memory back."""
        self.drain()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        state = weakref.ref(self.state)
        del self.state, self.control
        if state():  # an earlier error's traceback holds it, in a cycle
            gc.collect()
        torch.cuda.empty_cache()
