"""Runs a task on an engine in the caller's process."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from tqdm import tqdm

from rayllm.engine.adapters import LoRARequest
from rayllm.engine.params import SamplingParams, Segments
from rayllm.engine.request import Request
from rayllm.errors import RequestError
from rayllm.llm_engine import LLMEngine
from rayllm.pooling.tasks import Task

QUEUED_TOKENS = 1 << 15  # that are kept ready, so that the host tokenizes while the device works
AT_ONCE = 32  # prompts


def run_task(
    engine: LLMEngine, task: Task, request_ids: Iterator[str], lora: LoRARequest | None, use_tqdm: bool
) -> tuple[list[Request], np.ndarray]:
    """Gives the request of each prompt, and the task's results."""
    engine.check_ready()
    adapter = engine.adapter_of(lora)
    params, prompts = SamplingParams(max_tokens=0, seed=0, pooling=Segments()), task.prompts()
    requests: dict[str, Request] = {}
    pooled: dict[str, bytes] = {}
    queued = 0
    try:
        with tqdm(total=task.num_prompts, desc="Pooling", unit="prompt", disable=not use_tqdm) as progress:
            while True:
                batch = list(islice(prompts, AT_ONCE)) if queued < QUEUED_TOKENS else []
                if batch:
                    token_ids = {next(request_ids): prompt.token_ids for prompt in batch}
                    made = engine.input_processor.make_requests(token_ids, params, adapter)
                    for request, prompt in zip(made, batch, strict=True):
                        request.params.pooling, requests[request.id] = prompt.segments, request
                        with engine.resetting_on(BaseException):
                            engine.output_processor.add(request)
                        queued += len(prompt.token_ids)
                    continue
                if not queued:
                    return [*requests.values()], task.results([*map(pooled.__getitem__, requests)])
                deltas = engine.next_deltas()
                for delta in deltas:
                    if delta.pooled is None:
                        raise RequestError(delta.error or "")
                    pooled[delta.request_id] = delta.pooled
                    queued -= len(requests[delta.request_id].prompt_token_ids)
                progress.update(len(deltas))
    finally:
        engine.abort_request(requests.keys() - pooled.keys())
