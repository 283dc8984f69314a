"""Calls that run between two steps.

A call of Ray's carries the arguments and the result. A marker among the steps, over ZeroMQ, gives its turn.
"""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any


class CallQueue:
    """The caller sends no second call before the first has returned."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[tuple[Future[Any], str, tuple[Any, ...]]] = SimpleQueue()

    def call(self, method: str, *arguments: Any) -> Any:
        """From a thread of Ray's."""
        result: Future[Any] = Future()
        self.calls.put((result, method, arguments))
        return result.result()

    def run_next(self, target: Callable[..., Any]) -> None:
        """From the thread that steps, at the marker."""
        result, method, arguments = self.calls.get()
        try:
            result.set_result(target(method, *arguments))
        except Exception as error:
            result.set_exception(error)
