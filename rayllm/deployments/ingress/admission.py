"""Bounds a model's queue over all ingresses. Serve's own limit is for each handle, so it would grow with them."""

from collections.abc import Iterator
from contextlib import contextmanager

from rayllm.deployments.cluster.monitor import ModelView
from rayllm.errors import OverloadedError


class Admission:
    """The monitor shares out the model's room every second, and this keeps within the ingress's part."""

    def __init__(self, model: str, max_queued_requests: int) -> None:
        self.model = model
        self.max_queued_requests = max_queued_requests
        self.open_calls = 0
        self.latest: ModelView | None = None

    @property
    def view(self) -> ModelView:
        assert self.latest, "an ingress takes requests only once it has heard from the monitor"
        return self.latest

    @contextmanager
    def admit(self) -> Iterator[None]:
        if self.open_calls >= self.view.allowance:
            raise OverloadedError(f"The queue of {self.model} is full. Try again.")
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1
