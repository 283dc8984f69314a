"""For a trainer in another process than its engine. Each gives an argument for `LLM.update_weights`."""

from rayllm.engine.worker.shared_weights import SharedWeights
from rayllm.engine.worker.weight_broadcast import WeightBroadcast, WeightSender

__all__ = ["SharedWeights", "WeightBroadcast", "WeightSender"]
