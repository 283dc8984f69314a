"""For a trainer in another process than its engine. Each gives an argument for `LLM.update_weights`."""

from rayllm.engine.worker.weight_transfer import SharedWeights, WeightBroadcast, WeightSender

__all__ = ["SharedWeights", "WeightBroadcast", "WeightSender"]
