"""Records a reply: in the metrics, in the log, and as an OpenTelemetry span."""

import logging
import time
from collections import Counter
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from rayllm.api.model import ModelChangedError
from rayllm.engine.request import Delta

if TYPE_CHECKING:
    from rayllm.api.reply import Reply

logger = logging.getLogger("ray.serve.rayllm")  # under Serve's logger, whose handlers reach the operator
tracer = trace.get_tracer("rayllm")  # it records once Serve's `tracing_config` has set a provider

PROPAGATOR = TraceContextTextMapPropagator()


class ReplyAccount:
    """A context manager around a reply's generation."""

    def __init__(self, reply: "Reply") -> None:
        self.reply = reply
        self.context = reply.target.context
        self.metrics = reply.target.model.metrics
        self.counted_tokens = 0
        self.queued_s = 0.0
        self.first_token_at: float | None = None
        self.last_batch_at = 0.0
        self.finish_reasons: list[str] = []

    def __enter__(self) -> "ReplyAccount":
        self.metrics.open_sequences += self.reply.choices
        return self

    def record(self, batch: list[Delta]) -> None:
        """After the reply has taken the batch in."""
        metrics, reply, now = self.metrics, self.reply, time.monotonic()
        metrics.count("generation_tokens", reply.completion_tokens - self.counted_tokens)
        self.counted_tokens = reply.completion_tokens
        if self.first_token_at is None:
            self.first_token_at, self.queued_s = now - batch[0].decode_s, batch[0].queued_s
            metrics.count("prompt_tokens", reply.prompt_tokens)
            metrics.observe("request_queue_time_seconds", self.queued_s)
            metrics.observe("time_to_first_token_seconds", self.first_token_at - self.context.arrival)
        elif reply.stream:
            metrics.observe("inter_token_latency_seconds", now - self.last_batch_at)
        self.last_batch_at = now
        for delta in batch:
            if delta.finish_reason:
                self.finish_reasons.append(delta.finish_reason)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        self.metrics.open_sequences -= self.reply.choices
        if isinstance(error, ModelChangedError):  # it runs again, and counts then
            return
        failed = isinstance(error, Exception)
        self.finish_reasons += ["error" if failed else "abort"] * (self.reply.choices - len(self.finish_reasons))
        seconds = time.monotonic() - self.context.arrival
        self.count(seconds, succeeded=error is None)
        self.log(seconds, f"failed with {type(error).__name__}" if failed else "abandoned" if error else "answered")
        self.trace(seconds, type(error).__name__ if failed else None)

    def count(self, seconds: float, succeeded: bool) -> None:
        metrics, reply = self.metrics, self.reply
        for reason, times in Counter(self.finish_reasons).items():
            metrics.count("request_finished", times, reason)
        if caller := self.context.caller:
            metrics.count("key_requests", 1, caller.name)
            metrics.count("key_prompt_tokens", 0 if self.first_token_at is None else reply.prompt_tokens, caller.name)
            metrics.count("key_generation_tokens", self.counted_tokens, caller.name)
        if not succeeded:
            return
        metrics.count("request_success")
        metrics.observe("e2e_request_latency_seconds", seconds)
        metrics.observe("request_prompt_tokens", reply.prompt_tokens)
        metrics.observe("request_generation_tokens", reply.completion_tokens)
        if self.first_token_at and (later_tokens := reply.completion_tokens / reply.choices - 1) > 0:
            metrics.observe("time_per_output_token_seconds", (self.last_batch_at - self.first_token_at) / later_tokens)

    def log(self, seconds: float, ending: str) -> None:
        reply, target = self.reply, self.reply.target
        details = f", key {self.context.caller.name}" if self.context.caller else ""
        if target.logs_prompts:  # as Python would write them, so that a line break stays in the line
            tokenizer, ids = target.input_processor.tokenizer, [one.prompt_token_ids for one in reply.requests]
            details += f", prompts {[*map(tokenizer.decode, ids)] if tokenizer else ids!r}"
        logger.info(
            "%s to %s %s in %.2f s: %d prompt tokens (%d cached), %d generated%s",
            *(reply.id, target.name, ending, seconds),
            *(reply.prompt_tokens, reply.cached_tokens, reply.completion_tokens, details),
        )

    def trace(self, seconds: float, error: str | None) -> None:
        """Under the client's `traceparent`, or else under Serve's own span. The attributes are named as vLLM's."""
        headers = {name: self.context.headers.get(name.encode(), b"").decode("latin-1") for name in PROPAGATOR.fields}
        parent = PROPAGATOR.extract(headers) if headers["traceparent"] else None
        span = tracer.start_span("llm_request", parent, trace.SpanKind.SERVER, start_time=ns_ago(seconds))
        if span.is_recording():
            reply = self.reply
            span.set_attributes(
                {
                    "gen_ai.request.id": reply.id,
                    "gen_ai.request.model": reply.target.name,
                    "gen_ai.response.finish_reasons": self.finish_reasons,
                    "gen_ai.usage.prompt_tokens": reply.prompt_tokens,
                    "gen_ai.usage.completion_tokens": reply.completion_tokens,
                    "gen_ai.latency.time_in_queue": self.queued_s,
                    "gen_ai.latency.e2e": seconds,
                }
            )
            if self.first_token_at:
                span.set_attribute("gen_ai.latency.time_to_first_token", self.first_token_at - self.context.arrival)
            if error:
                span.set_status(trace.StatusCode.ERROR, error)
        span.end()


def ns_ago(seconds: float) -> int:
    return time.time_ns() - int(seconds * 1e9)
