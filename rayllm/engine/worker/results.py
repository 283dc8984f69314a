"""A step's result, from its launch until the host has read it."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.sampling.constraints import Constraint
from rayllm.engine.sampling.logprobs import PendingLogprobs
from rayllm.engine.step import StepResult, TokenLogprobs
from rayllm.engine.worker.slots import StepInputs


@dataclass
class InFlight:
    """Its tensors are on the host, and valid once `done` is."""

    inputs: StepInputs
    prompt_logprobs: list[PendingLogprobs] = field(default_factory=list)
    outcome: Tensor | None = None  # see `accept`
    logprobs: PendingLogprobs | None = None
    constrained: dict[int, Constraint] = field(default_factory=dict)
    done: torch.cuda.Event | None = None

    @cached_property
    def result(self) -> StepResult:
        """Waits for the device, and tells the constraints of their tokens."""
        if self.done:
            self.done.synchronize()
        result = StepResult([], prompt_logprobs=self.read_prompt_logprobs())
        if self.outcome is None:
            return result
        sampling, outcome = self.inputs.sampling, self.outcome.numpy()
        slots = sampling.slots.tolist()
        counts = (outcome[:, 2] - outcome[:, 1] + 1).tolist()
        windows = result.tokens = outcome[:, 3:].tolist()
        if outcome.shape[1] > 4:
            result.tokens = [window[:count] for window, count in zip(windows, counts, strict=True)]
        for row, constraint in self.constrained.items():
            failure, count = constraint.failure, counts[row]
            constraint.advance(result.tokens[row], windows[row][count:])
            if failure and failure[0] < count:
                result.tokens[row] = windows[row][: failure[0]]
                result.errors[slots[row]] = failure[1]
        if self.logprobs:
            logprobs, firsts = self.logprobs.read(), sampling.first.tolist()
            for row in np.flatnonzero(self.logprobs.alternatives[sampling.first] >= 0).tolist():
                result.logprobs[slots[row]] = logprobs[firsts[row] : firsts[row] + counts[row]]
        return result

    def read_prompt_logprobs(self) -> dict[int, list[TokenLogprobs]]:
        by_slot = defaultdict(list)
        logprobs = (score for chunk in self.prompt_logprobs for score in chunk.read())
        for slot, score in zip(self.inputs.prompt_indices[1].tolist(), logprobs, strict=True):
            by_slot[slot].append(score)
        return by_slot
