"""The figures of `/metrics`, under vLLM's names. They live in the ingress, so they outlast any replica."""

import time
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from rayllm.engine.core import Stats

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
STALE_S = 4.0  # a replica that has not reported for this long no longer counts
FORGOTTEN_S = 3600.0

COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "generation_tokens": "Tokens of replies.",
    "request_success": "Requests that got their whole reply.",
    "resumed_streams": "Times that a request went on after its replica had died.",
}
ENGINE_COUNTERS = {  # with the field of `Stats`
    "prefix_cache_queries": ("prompt_tokens", "Prompt tokens that were looked for in the cache."),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens that the cache supplied."),
    "num_preemptions": ("preemptions", "Times that a sequence yielded its blocks."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Drafts that were checked."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafts that were accepted."),
}
GAUGES = {  # with the key in `ModelMetrics.load`
    "num_requests_running": ("running", "Sequences that run in an engine."),
    "num_requests_waiting": ("waiting", "Sequences that wait for a replica, or within one."),
    "kv_cache_usage_perc": ("cache_usage", "The share of the KV cache that running sequences hold, from 0 to 1."),
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token, for streams.",
    "time_per_output_token_seconds": "A stream's mean time for each token after its first.",
    "request_queue_time_seconds": "How long a request waited within its engine before it ran.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        common: dict = {"labelnames": ["model_name"], "registry": self.registry}
        counters = COUNTERS | {name: text for name, (_, text) in ENGINE_COUNTERS.items()}
        self.counters = {name: Counter(f"rayllm:{name}", text, **common) for name, text in counters.items()}
        self.gauges = {name: Gauge(f"rayllm:{name}", text, **common) for name, (_, text) in GAUGES.items()}
        self.histograms = {
            name: Histogram(f"rayllm:{name}", text, buckets=SECONDS, **common) for name, text in HISTOGRAMS.items()
        }

    def of(self, model: str) -> "ModelMetrics":
        return ModelMetrics(self, model)

    def render(self) -> bytes:
        return generate_latest(self.registry)


class ModelMetrics:
    def __init__(self, metrics: Metrics, model: str) -> None:
        self.counters = {name: counter.labels(model) for name, counter in metrics.counters.items()}
        self.histograms = {name: histogram.labels(model) for name, histogram in metrics.histograms.items()}
        self.reports: dict[str, tuple[float, Stats]] = {}  # by replica, with the time of arrival
        self.open_sequences = 0
        self.generated = 0  # as the engines count, so with the replies that have not been sent yet
        for name, (key, _) in GAUGES.items():
            metrics.gauges[name].labels(model).set_function(partial(self.figure, key))

    def count(self, name: str, amount: float = 1) -> None:
        self.counters[name].inc(amount)

    def observe(self, name: str, seconds: float) -> None:
        self.histograms[name].observe(seconds)

    def figure(self, key: str) -> float:
        return self.load()[key]

    def hear(self, replica: str, stats: Stats) -> None:
        now = time.monotonic()
        _, before = self.reports.get(replica, (0.0, Stats()))
        self.generated += stats.generated_tokens - before.generated_tokens
        for name, (field, _text) in ENGINE_COUNTERS.items():
            self.count(name, stats[field] - before[field])
        self.reports = {key: report for key, report in self.reports.items() if now - report[0] < FORGOTTEN_S}
        self.reports[replica] = now, stats

    def engines(self) -> list[Stats]:
        return [stats for heard, stats in self.reports.values() if time.monotonic() - heard < STALE_S]

    def load(self) -> dict[str, float]:
        live = self.engines()
        running = sum(stats.running for stats in live)
        in_engines = sum(stats.waiting for stats in live)
        return {
            "running": running,
            "waiting": max(self.open_sequences - running, in_engines),
            "cache_usage": sum(stats.cache_usage for stats in live) / max(len(live), 1),
            "generated_tokens": self.generated,
        }
