"""The application, with a worker that only sleeps, about as long as an 8B model's step takes on an H100."""

import time
from collections import deque
from typing import Any

from ray.serve import Application

from rayllm.deployments.application import build_application
from rayllm.deployments.executor.placement import SERVED_MAX_NUM_BATCHED_TOKENS
from rayllm.deployments.executor.worker_actor import WorkerActor
from rayllm.deployments.replica.deployment import ModelReplica
from rayllm.engine.step import Capacity, Step, StepResult

WEIGHTS_S = 5.4e-3  # to read them all
TOKEN_S = 23e-6  # to compute one
CACHED_TOKEN_S = 44e-9  # to attend to one
TILDE = 93  # its token, which a client can count in the text


class SleepingWorker:
    def __init__(self, step_tokens: int) -> None:
        self.capacity = Capacity(1024, step_tokens, 16, device_pages=28_000)
        self.num_computed_tokens: dict[int, int] = {}
        self.admitted: dict[int, int] = {}
        self.steps: deque[tuple[float, int]] = deque()  # when each ends, and how many rows sample
        self.busy_until = 0.0

    def submit(self, step: Step) -> None:
        for admission in step.admissions:
            self.num_computed_tokens[admission.slot] = admission.num_computed_tokens
            self.admitted[admission.slot] = len(admission.tokens)
        for slot, num_tokens in zip(step.slots, step.num_scheduled_tokens, strict=True):
            self.num_computed_tokens[slot] += num_tokens
        attention_s = sum(self.num_computed_tokens[slot] for slot in step.slots) * CACHED_TOKEN_S
        self.busy_until = max(self.busy_until, time.monotonic())
        self.busy_until += max(WEIGHTS_S, sum(step.num_scheduled_tokens) * TOKEN_S) + attention_s
        self.steps.append(
            (self.busy_until, sum(self.num_computed_tokens[slot] >= self.admitted[slot] for slot in step.slots))
        )

    def collect(self) -> StepResult:
        end, rows = self.steps.popleft()
        time.sleep(max(0, end - time.monotonic()))
        return StepResult([[TILDE]] * rows)


class SleepingWorkerActor(WorkerActor):
    """Imports no torch."""

    def init_device(self, *arguments: Any) -> None:
        pass

    def init_distributed(self, driver: Any) -> None:
        pass

    def load_model(self, model: str) -> None:
        self.worker = SleepingWorker(self.settings.max_num_batched_tokens or SERVED_MAX_NUM_BATCHED_TOKENS)


class SleepingReplica(ModelReplica):
    worker_class = SleepingWorkerActor


def build_app(args: dict[str, Any]) -> Application:
    return build_application(args, SleepingReplica)
