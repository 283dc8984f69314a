"""An LLM server native to Ray Serve, with its own engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayllm.async_llm import AsyncLLM, AsyncLLMEngine
    from rayllm.engine.adapters import LoRARequest
    from rayllm.engine.params import BeamSearchParams, RequestOutputKind, SamplingParams, StructuredOutputsParams
    from rayllm.engine_args import AsyncEngineArgs, EngineArgs
    from rayllm.errors import EngineError, OverloadedError, RequestError, SetupError, UnknownModelError
    from rayllm.llm import LLM
    from rayllm.llm_engine import LLMEngine, TextPrompt, TokensPrompt
    from rayllm.outputs import CompletionOutput, Logprob, PoolingRequestOutput, RequestOutput
    from rayllm.pooling.params import PoolingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchParams",
    "CompletionOutput",
    "EngineArgs",
    "EngineError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "OverloadedError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SetupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnknownModelError",
]


def __getattr__(name: str) -> Any:
    """Imports at the first use, so that the command and Ray's actors start sooner."""
    for module in (
        ("errors", "engine.params", "pooling.params", "engine_args", "outputs", "llm_engine", "llm", "async_llm")
        if name in __all__
        else ()
    ):
        if found := getattr(import_module(f"rayllm.{module}"), name, None):
            return found
    raise AttributeError(f"module 'rayllm' has no attribute {name!r}")
