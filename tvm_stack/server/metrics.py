"""What /metrics reports. No label holds anything that a client wrote."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from tvm_stack.engine.loop import Engine
from tvm_stack.engine.results import Completion
from tvm_stack.engine.tensor.loop import TensorEngine
from tvm_stack.server.admission import Admission

_PREFIX = "tvmstack"
_MODEL_LABEL = "model_name"  # as in vLLM
# Kubernetes inference gateways look for these under vLLM's names unless they are told others.
_GATEWAY_NAMES = {
    "sequences_running": "num_requests_running",
    "sequences_waiting": "num_requests_waiting",
    "kv_usage_ratio": "kv_cache_usage_perc",
}
_SECONDS = [round(step * 10**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]


class HttpMetrics(Collector):
    """What a server reports. With several models, each sample has the name of its own as `model_name`."""

    def __init__(self, models: Mapping[str, "ModelMetrics"]) -> None:
        self._models, self._several = models, len(models) > 1
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        labels = ("route", "status", *([_MODEL_LABEL] if self._several else []))
        meaning = "HTTP requests; 499 is a hang-up."
        self._requests = Counter("requests", meaning, labels, namespace=_PREFIX, registry=self._registry)

    def response(self, accept: str) -> Response:
        encode, kind = choose_encoder(accept)
        return Response(encode(self._registry), headers={"content-type": kind})

    def answered(self, route: str, status: int, model: str) -> None:
        self._requests.labels(route, status, *([model] if self._several else [])).inc()

    def collect(self) -> Iterable[Metric]:
        """Models of one kind have the same families, and a scrape may hold each only once."""
        families: dict[str, Metric] = {}
        for name, metrics in self._models.items():
            label = {_MODEL_LABEL: name} if self._several else {}
            for family in metrics.registry.collect():
                samples = [sample._replace(labels=sample.labels | label) for sample in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        return families.values()


class ModelMetrics:
    def __init__(self, levels: Collector) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(levels)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace=_PREFIX, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            name, meaning, namespace=_PREFIX, unit="seconds", buckets=_SECONDS, registry=self.registry
        )


class Metrics(ModelMetrics):
    """What a language model reports."""

    def __init__(self, engine: Engine, admission: Admission, name: str) -> None:
        super().__init__(_Levels(engine, admission, name))
        self._sequences = self._counter("sequences", "Sequences that have ended.", "outcome")
        self._prompt = self._counter("prompt_tokens", "Prompt tokens of finished sequences.")
        self._cached = self._counter("cached_prompt_tokens", "Those that were found in the prefix cache.")
        self._generated = self._counter("generated_tokens", "Tokens that sequences generated.")
        self._first_token = self._histogram("time_to_first_token", "From arrival, the queue included.")
        self._per_token = self._histogram("time_per_token", "Each sequence's mean, after its first token.")

    def finished(self, completion: Completion, seconds_before_submission: float) -> None:
        count = len(completion.token_ids)
        self.ended(completion.finish_reason, count)
        self._prompt.inc(len(completion.prompt_token_ids))
        self._cached.inc(completion.cached_tokens)
        if count:
            self._first_token.observe(seconds_before_submission + completion.prefill_seconds)
        if count > 1:
            self._per_token.observe(completion.decode_seconds / (count - 1))

    def ended(self, outcome: str, generated: int) -> None:
        self._sequences.labels(outcome).inc()
        self._generated.inc(generated)


class TensorMetrics(ModelMetrics):
    def __init__(self, engine: TensorEngine, admission: Admission) -> None:
        super().__init__(_TensorLevels(engine, admission))
        self._duration = self._histogram("request_duration", "Of answered requests, the queue included.")
        self._prompt = self._counter("prompt_tokens", "Tokens of the texts that were embedded or ranked.")

    def finished(self, seconds: float) -> None:
        self._duration.observe(seconds)

    def embedded(self, tokens: int) -> None:
        self._prompt.inc(tokens)


class _TensorLevels(Collector):
    def __init__(self, engine: TensorEngine, admission: Admission) -> None:
        self._engine = engine
        self._admission = admission

    def collect(self) -> Iterator[Metric]:
        for name, meaning, level in (
            ("requests_held", "Requests that run or wait.", self._admission.taken),
            ("requests_limit", "The most that may run and wait together.", self._admission.capacity),
        ):
            yield GaugeMetricFamily(f"{_PREFIX}_{name}", meaning, level)
        for name, meaning, total in (
            ("batches", "Runs of the model.", self._engine.steps),
            ("batch_rows", "Rows in those runs.", self._engine.rows),
            ("batch_seconds", "Time in those runs.", self._engine.seconds),
        ):
            yield CounterMetricFamily(f"{_PREFIX}_{name}", meaning, total)


class _Levels(Collector):
    """Read at each scrape, so that a step pays nothing for them."""

    def __init__(self, engine: Engine, admission: Admission, name: str) -> None:
        self._engine = engine
        self._admission = admission
        self._name = name
        self._page_size = engine.scheduler.limits.page_size

    def collect(self) -> Iterator[Metric]:
        stats, admission = self._engine.stats(), self._admission
        waiting = max(admission.taken - stats.running, 0)  # also those that are still being tokenized
        for name, meaning, level in (
            ("sequences_running", "Sequences in the batch.", stats.running),
            ("sequences_waiting", "Sequences in the queue.", waiting),
            ("sequences_limit", "The most that may run and wait together.", admission.capacity),
            ("kv_pages_used", "KV pages that sequences hold.", stats.pages_used),
            ("kv_pages_cached", "KV pages that only the prefix cache holds.", stats.pages_cached),
            ("kv_pages", "All KV pages.", stats.pages_total),
            ("kv_usage_ratio", "The share of KV pages in use.", stats.pages_used / stats.pages_total),
        ):
            yield GaugeMetricFamily(f"{_PREFIX}_{name}", meaning, level)
            if name in _GATEWAY_NAMES:
                yield self._for_gateways(_GATEWAY_NAMES[name], meaning, level)
        cache = {"block_size": str(self._page_size), "num_gpu_blocks": str(stats.pages_total)}
        yield self._for_gateways("cache_config_info", "Tokens in a KV page, and all pages.", 1, **cache)
        for name, meaning, total in (
            ("preemptions", "Times that a sequence gave up its pages.", stats.preemptions),
            ("drafted_tokens", "Tokens that the draft guessed.", stats.drafted_tokens),
            ("accepted_tokens", "Guesses that were right.", stats.accepted_tokens),
            ("encoded_items", "Pictures, sounds and sources that a tower ran for.", stats.encoded_items),
            ("cached_items", "Those that needed no tower.", stats.cached_items),
            ("encoding_seconds", "Time in towers.", stats.encoding_seconds),
        ):
            yield CounterMetricFamily(f"{_PREFIX}_{name}", meaning, total)

    def _for_gateways(self, name: str, meaning: str, level: float, **labels: str) -> Metric:
        family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=[_MODEL_LABEL, *labels])
        family.add_metric([self._name, *labels.values()], level)
        return family
