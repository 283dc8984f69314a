"""An LLM server native to Ray Serve, with its own engine."""

from rayllm.async_llm import AsyncLLM
from rayllm.engine.adapters import LoRARequest
from rayllm.engine.params import BeamSearchParams, SamplingParams, StructuredOutputsParams
from rayllm.errors import EngineError, RequestError, SetupError
from rayllm.llm import LLM
from rayllm.llm_engine import LLMEngine
from rayllm.outputs import CompletionOutput, Logprob, RequestOutput

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchParams",
    "CompletionOutput",
    "EngineError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SetupError",
    "StructuredOutputsParams",
]
