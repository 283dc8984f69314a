"""Gives vLLM dummy weights of the same distribution as rayllm's, so that a mixture is equal work for both.

vLLM's own lie within ±0.001, norms included. A router's scores then tie, and all tokens take the same few experts.
"""

from typing import Any

import torch


class Redraw:
    """vLLM mixes this into its worker. Call it with `llm.collective_rpc("redraw_weights")`."""

    model_runner: Any

    @torch.inference_mode()
    def redraw_weights(self) -> None:
        """In place, for the CUDA graphs. Quantized matrices stay as they are."""
        for name, tensor in self.model_runner.get_model().state_dict().items():
            if name.endswith("bias"):
                tensor.zero_()
            elif tensor.dim() == 1 and name.endswith((".weight", "router.scale", "expert_scale", "scalar")):
                tensor.fill_(1)
            elif name.endswith("weight") and tensor.dtype in (torch.bfloat16, torch.float32):
                tensor.normal_(0, 0.02)
