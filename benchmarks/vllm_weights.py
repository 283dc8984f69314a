"""Gives vLLM the dummy weights that rayllm makes up, so that both have equal work.

vLLM's own lie within ±0.001, norms included. A router's scores then tie, and all tokens take the same few experts.
Its integers are left uninitialized and its FP8 rounds to zero, which changes the card's power and so its clock.
"""

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from benchmarks import vllm_compiles
from rayllm.engine.weights.dummy import Dummy


@register_model_loader("dummy")
class Loader(DummyModelLoader):
    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        source = Dummy(torch.device("cuda"))
        for name, tensor in model.state_dict().items():
            is_quantized = tensor.element_size() == 1 or name.endswith("qweight")
            if tensor.numel() and (is_quantized or tensor.is_floating_point()):
                drawn = source.get(name, tensor.shape, tensor.dtype if is_quantized else None)
                tensor.copy_(drawn.float().abs() if "scale" in name else drawn)


class Extension(vllm_compiles.Extension):
    """Named as `worker_extension_cls`, it makes vLLM's worker import this module."""
