"""A worker's `/health` and `/metrics`, served on threads of their own."""

import contextlib
import json
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from dataflow.worker import store
from dataflow.worker.database import Database
from dataflow.worker.jobs import STATUSES, QueueError
from dataflow.worker.journal import HAPPENINGS, logger


class Vitals(NamedTuple):
    """What a worker reports of itself at `/health` and `/metrics`."""

    problem: str | None
    running: int
    happenings: dict[str, int]


@contextlib.contextmanager
def serving(address: tuple[str, int], db: str, vitals: Callable[[], Vitals]) -> Iterator[None]:
    try:
        server = _Server(address, db, vitals)
    except (OSError, OverflowError) as error:
        raise QueueError(
            f"Cannot serve metrics on {address[0]}:{address[1]}: {error}. Choose another port."
        ) from error
    thread = threading.Thread(target=server.serve_forever, args=[0.1], name="dataflow-metrics")
    with server:
        thread.start()
        logger.info("Serving /health and /metrics at http://%s:%d", *server.server_address[:2])
        try:
            yield
        finally:
            server.shutdown()
            thread.join()


class _Server(socketserver.ThreadingTCPServer):
    """Not an `HTTPServer`, which would look its own name up in the DNS."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, address: tuple[str, int], db: str, vitals: Callable[[], Vitals]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, _Handler)
        self.db, self.vitals = db, vitals

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        problem, running, happenings = self.vitals()
        yield GaugeMetricFamily("dataflow_worker_healthy", "1 if /health is 200.", not problem)
        yield GaugeMetricFamily("dataflow_worker_running", "This worker's jobs.", running)
        events = CounterMetricFamily(
            "dataflow_worker_events", "This worker's job events.", labels=["event"]
        )
        for name in HAPPENINGS:
            events.add_metric([name], happenings.get(name, 0))
        yield events
        jobs = GaugeMetricFamily("dataflow_jobs", "The database's jobs.", labels=["status"])
        # The rest matters most when the database cannot be read.
        with contextlib.suppress(QueueError):
            with contextlib.closing(Database(self.db, create=False)) as db:
                counts = store.counts(db)
            for status in STATUSES:
                jobs.add_metric([status], counts.get(status, 0))
        yield jobs


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path in ("/health", "/healthz"):
            problem, running, _ = self.server.vitals()
            body = {"status": "unhealthy" if problem else "ok", "problem": problem}
            text = json.dumps(body | {"running": running})
            self._reply(503 if problem else 200, text, "application/json")
        elif path == "/metrics":
            self._reply_with_metrics()
        else:
            self._reply(404, "There are only /health and /metrics.")

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each probe would drown the worker's own."""

    def _reply_with_metrics(self) -> None:
        try:
            import prometheus_client as prometheus
        except ImportError:
            self._reply(501, "Metrics need the extra: pip install 'dataflow-frames[metrics]'.")
            return
        registry = prometheus.CollectorRegistry()
        registry.register(self.server)
        prometheus.ProcessCollector(registry=registry)
        text = prometheus.generate_latest(registry).decode().rstrip()
        self._reply(200, text, "text/plain; version=0.0.4")

    def _reply(self, status: int, text: str, kind: str = "text/plain") -> None:
        body = f"{text}\n".encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
