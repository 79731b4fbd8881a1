"""What `GET /metrics` reports. No label holds a collection's name, of which there can be thousands."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    """One server's counters."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("sluicedb_requests", "Requests answered.", ["method", "status"], registry=registry)
        self._seconds = Histogram(
            "sluicedb_request_seconds", "Time from a request's headers to its answer.", ["method"], registry=registry,
            buckets=SECONDS,
        )  # fmt: skip

    def add_gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"sluicedb_{name}", meaning, registry=self._registry).set_function(read)

    def observe(self, method: str, status: int, seconds: float) -> None:
        self._requests.labels(method, status).inc()
        self._seconds.labels(method).observe(seconds)

    def text(self) -> bytes:
        """All of them, in Prometheus's text format."""
        return generate_latest(self._registry)
