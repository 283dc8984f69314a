"""The figures of `/metrics`, under vLLM's names. Each process counts for itself, and the counts add up."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from rayllm.engine.core import Stats

Series = tuple[str, ...]  # a metric's name, and the values of its labels
Totals = dict[Series, list[float]]  # a counter's value; or a histogram's count in each bucket, and then its sum

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
TOKENS = (*(step * 10**power for power in range(6) for step in (1, 2, 5)), 10**6)
MODEL = ("model_name",)

ENGINE_COUNTERS = {  # with the field of `Stats`
    "prefix_cache_queries": ("prompt_tokens", "Prompt tokens that were looked for in the prefix cache."),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens that the prefix cache supplied."),
    "num_preemptions": ("preemptions", "Times that a sequence was preempted."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Draft tokens that were verified."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens that were accepted."),
    "engine_generation_tokens": ("generated_tokens", "Tokens that the engines generated, sent or not."),
}
COUNTERS = {  # with their labels
    "prompt_tokens": (MODEL, "Tokens of prompts."),
    "generation_tokens": (MODEL, "Tokens of replies."),
    "request_success": (MODEL, "Requests that got their whole reply."),
    "resumed_streams": (MODEL, "Times that a request went on after its replica had died."),
    **{name: (MODEL, text) for name, (_, text) in ENGINE_COUNTERS.items()},
    "request_finished": ((*MODEL, "finished_reason"), "Choices that ended: by stop, length, abort or error."),
    "key_requests": ((*MODEL, "key"), "Requests, by the name of their API key."),
    "key_prompt_tokens": ((*MODEL, "key"), "Tokens of prompts, by the name of the API key."),
    "key_generation_tokens": ((*MODEL, "key"), "Tokens of replies, by the name of the API key."),
    "http_requests": (("route", "status"), "HTTP requests. A hang-up is 499, and a broken stream has its error's."),
}
GAUGES = {  # with the key in `Snapshot.load`
    "num_requests_running": ("running", "Sequences that run in an engine."),
    "num_requests_waiting": ("waiting", "Sequences that wait for a replica, or within one."),
    "kv_cache_usage_perc": ("cache_usage", "The share of the KV cache that running sequences hold, from 0 to 1."),
}
HISTOGRAMS = {  # with their buckets
    "time_to_first_token_seconds": (SECONDS, "From a request's arrival to its first token."),
    "inter_token_latency_seconds": (SECONDS, "Between the chunks of a stream."),
    "time_per_output_token_seconds": (SECONDS, "A request's mean time for each token after its first."),
    "request_queue_time_seconds": (SECONDS, "How long a request waited within its engine before it ran."),
    "e2e_request_latency_seconds": (SECONDS, "From a request's arrival to its end."),
    "request_prompt_tokens": (TOKENS, "The length of a request's prompts."),
    "request_generation_tokens": (TOKENS, "The length of a request's reply."),
}


class Metrics:
    """What this process has counted."""

    def __init__(self) -> None:
        self.totals: Totals = {}
        self.models: dict[str, ModelMetrics] = {}

    def of(self, model: str) -> "ModelMetrics":
        if model not in self.models:
            self.models[model] = ModelMetrics(self, model)
        return self.models[model]

    def count(self, series: Series, amount: float = 1) -> None:
        self.totals.setdefault(series, [0])[0] += amount

    async def snapshot(self) -> "Snapshot":
        """Of the whole server, which here is this process."""
        return Snapshot(self.totals, {name: ModelLoad(one.open_sequences) for name, one in self.models.items()})


class ModelMetrics:
    def __init__(self, metrics: Metrics, model: str) -> None:
        self.metrics = metrics
        self.model = model
        self.open_sequences = 0
        self.histograms = {name: (buckets, [0.0] * (len(buckets) + 2)) for name, (buckets, _) in HISTOGRAMS.items()}
        metrics.totals |= {(name, model): counts for name, (_, counts) in self.histograms.items()}
        metrics.totals |= {(name, model): [0] for name, (labels, _) in COUNTERS.items() if labels == MODEL}

    def count(self, name: str, amount: float = 1, *labels: str) -> None:
        self.metrics.count((name, self.model, *labels), amount)

    def observe(self, name: str, value: float) -> None:
        buckets, counts = self.histograms[name]
        counts[bisect_left(buckets, value)] += 1
        counts[-1] += value


def engine_totals(model: str, stats: Stats) -> Totals:
    return {(name, model): [stats[key]] for name, (key, _) in ENGINE_COUNTERS.items()}


@dataclass
class ModelLoad:
    open_sequences: int = 0  # in all ingresses
    engines: list[Stats] = field(default_factory=list)


@dataclass
class Snapshot:
    """The whole server's figures at one time."""

    totals: Totals
    models: dict[str, ModelLoad]

    def load(self, model: str) -> dict[str, float]:
        load = self.models[model]
        running = sum(stats.running for stats in load.engines)
        return {
            "running": running,
            "waiting": max(load.open_sequences - running, sum(stats.waiting for stats in load.engines)),
            "cache_usage": sum(stats.cache_usage for stats in load.engines) / max(len(load.engines), 1),
            "generated_tokens": self.totals["engine_generation_tokens", model][0],
        }

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        counters = {
            name: CounterMetricFamily(f"rayllm:{name}", text, labels=labels)
            for name, (labels, text) in COUNTERS.items()
        }
        histograms = {
            name: HistogramMetricFamily(f"rayllm:{name}", text, labels=MODEL) for name, (_, text) in HISTOGRAMS.items()
        }
        for (name, *labels), values in self.totals.items():
            if name in counters:
                counters[name].add_metric(labels, values[0])
            elif name in histograms:
                bounds = [*map(floatToGoString, HISTOGRAMS[name][0]), "+Inf"]
                histograms[name].add_metric(labels, list(zip(bounds, accumulate(values[:-1]), strict=True)), values[-1])
        yield from (*counters.values(), *histograms.values())
        for name, (key, text) in GAUGES.items():
            gauge = GaugeMetricFamily(f"rayllm:{name}", text, labels=MODEL)
            for model in self.models:
                gauge.add_metric([model], self.load(model)[key])
            yield gauge
