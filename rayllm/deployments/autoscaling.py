"""An autoscaling policy that follows what replicas measure of themselves, besides the number of requests."""

from typing import Any

from ray.serve.autoscaling_policy import replica_queue_length_autoscaling_policy
from ray.serve.config import AutoscalingContext


class PressurePolicy:
    """Asks for enough replicas to bring each figure to its target. Serve adds the delays and the bounds."""

    def __init__(self, targets: dict[str, float]) -> None:
        self.targets = targets  # by the names that `record_autoscaling_stats` gives

    def __call__(self, context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
        for_requests, state = replica_queue_length_autoscaling_policy(context)
        figures = context.aggregated_metrics or {}
        for_figures = [sum(figures.get(name, {}).values()) / target for name, target in self.targets.items()]
        return max(for_requests, *for_figures), state
