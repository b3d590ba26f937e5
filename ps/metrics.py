"""A server's Prometheus metrics, and the HTTP endpoint for them."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from embervault.ps.security import Security, join_address

Figures = Callable[[], Mapping[str, float]]

_SERIES_MAX = 100  # or made-up requests could add series without end
_BUCKETS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Metrics:
    """Counts calls. `address` is where `/metrics` is served, if it is."""

    def __init__(self) -> None:
        self.address: str | None = None
        self._http: _HttpServer | None = None
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._calls = Histogram(
            "embervault_call_seconds", "Calls served", ["op"], buckets=_BUCKETS, registry=registry
        )
        self._series: dict[str, Histogram] = {}
        self._received = Counter("embervault_received_bytes", "Requests", registry=registry)
        self._sent = Counter("embervault_sent_bytes", "Replies", registry=registry)
        self.refusals = Counter("embervault_refusals", "Calls without the token", registry=registry)

    def record(self, op: str, seconds: float, received: int, sent: int) -> None:
        """Count one call."""
        if op not in self._series and len(op) < 32 and len(self._series) < _SERIES_MAX:
            self._series[op] = self._calls.labels(op)
        if series := self._series.get(op):
            series.observe(seconds)
        self._received.inc(received)
        self._sent.inc(sent)

    def watch(self, figures: Figures) -> None:
        """Report `figures()` at each scrape. Names that end in `_total` are counters."""
        self._registry.register(_Watched(figures))

    def listen(self, host: str, port: int, security: Security) -> None:
        """Serve the metrics under the same TLS and token as the rows."""
        exposition = make_wsgi_app(self._registry)

        def guarded(environ: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
            if security.admits(environ.get("HTTP_AUTHORIZATION")):
                return list(exposition(environ, respond))
            respond("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
            return []

        try:
            self._http = http = _HttpServer(host, port, security)
        except OSError as error:
            raise OSError(f"cannot listen on {join_address(host, port)}: {error}") from None
        http.set_app(guarded)
        self.address = join_address(host, http.server_port)
        threading.Thread(target=http.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        """Stop listening."""
        if self._http:
            self._http.shutdown()
            self._http.server_close()


class _Watched(Collector):
    def __init__(self, figures: Figures) -> None:
        self._figures = figures

    def collect(self) -> Iterator[Metric]:
        for name, value in self._figures().items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"embervault_{name}", name.replace("_", " "), value)


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not logged."""


class _HttpServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int, security: Security) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler)
        if security.cert:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(security.cert, security.key)
            # The handshake runs on the request's thread, where a silent peer holds up nobody.
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def server_bind(self) -> None:
        # The inherited one looks up the host's name, which can take seconds.
        TCPServer.server_bind(self)
        self.server_name, self.server_port = "", self.socket.getsockname()[1]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scrape that breaks off is the scraper's to report."""
