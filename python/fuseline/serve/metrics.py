"""What `/metrics` tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = [x * 10.0**n for n in range(-3, 3) for x in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.paths: set[str] = set()  # Any other counts as one, so that a caller adds no series.
        ProcessCollector(registry=self.registry)
        self._requests = self._counter("requests", "Requests that have ended.", "path", "status")
        self._seconds = self._histogram("request_seconds", "From a request to its end.", "path")
        self.first_token = self._histogram("first_token_seconds", "From the queue to a token.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self.cached_tokens = self._counter("cached_tokens", "Those that needed no prefill.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens of replies.")

    def count(self, path: str, status: int, seconds: float) -> None:
        path = path if path in self.paths else "other"
        self._requests.labels(path, status).inc()
        self._seconds.labels(path).observe(seconds)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace="fuseline", registry=self.registry).set_function(read)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "fuseline", registry=self.registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(
            name, meaning, labels, "fuseline", registry=self.registry, buckets=_SECONDS
        )
