"""A gRPC server around a handler of messages, with the health check and metrics."""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from embervault.ps import wire
from embervault.ps.channel import LIMITS, METHODS
from embervault.ps.links import Handler
from embervault.ps.metrics import Metrics
from embervault.ps.security import Security, join_address

CALLS_MAX = 2048
"""Calls in progress. Each waiting worker holds one, and threads start only as needed."""
DRAIN_SECONDS = 20.0

_OPTIONS = [
    *LIMITS,
    ("grpc.so_reuseport", 0),  # or two servers would silently share a port
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


class Server:
    """Listens from its creation until `stop()`. Port 0 picks a free port."""

    def __init__(
        self,
        handler: Handler,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        security: Security | None = None,
        metrics_port: int | None = None,
        healthy: bool = True,
    ) -> None:
        security = security or Security()
        security.check_listening(host)
        self.metrics = Metrics()
        self._stopping = threading.Event()
        self._health = health.HealthServicer()
        self._threads = ThreadPoolExecutor(CALLS_MAX, "embervault-server")
        self._server = grpc.server(
            self._threads,
            [_Methods(handler, security, self.metrics)],
            options=_OPTIONS,
            maximum_concurrent_rpcs=CALLS_MAX,
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.set_healthy(healthy)
        self.address = join_address(host, self._bind(join_address(host, port), security))
        self._server.start()
        try:
            if metrics_port is not None:
                self.metrics.listen(host, metrics_port, security)
        except OSError:
            self.stop(0)
            raise

    def _bind(self, address: str, security: Security) -> int:
        try:
            if security.cert and security.key:
                pair = (security.key.read_bytes(), security.cert.read_bytes())
                credentials = grpc.ssl_server_credentials([pair])
                return int(self._server.add_secure_port(address, credentials))
            return int(self._server.add_insecure_port(address))
        except RuntimeError:
            tls = ", or the key does not fit the certificate" if security.cert else ""
            raise OSError(
                f"cannot listen on {address}: it is taken or not this machine's{tls}"
            ) from None

    def set_healthy(self, healthy: bool) -> None:
        """Set what the standard health check answers."""
        statuses = health_pb2.HealthCheckResponse
        for service in ("", wire.SERVICE):
            self._health.set(service, statuses.SERVING if healthy else statuses.NOT_SERVING)

    def stop_on_signals(self) -> None:
        """Have SIGTERM and SIGINT end `wait()`. Only the main thread may call this."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.request_stop())

    def request_stop(self) -> None:
        """End `wait()`, from any thread."""
        self._stopping.set()

    def wait(self) -> None:
        """Block until a stop is requested."""
        # A signal may land on another thread, and Python then handles it only when this one wakes.
        while not self._stopping.is_set():
            time.sleep(0.1)

    def stop(self, seconds: float = DRAIN_SECONDS) -> None:
        """Take no new calls, and give those in progress `seconds` to finish."""
        self._health.enter_graceful_shutdown()
        self._server.stop(seconds).wait()
        self._threads.shutdown()
        self.metrics.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class _Methods(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Checks the token, and turns bytes into messages and back."""

    def __init__(self, handler: Handler, security: Security, metrics: Metrics) -> None:
        self._handler, self._security, self._metrics = handler, security, metrics
        self._methods = {
            f"/{wire.SERVICE}/{name}": getattr(grpc, f"{kind}_rpc_method_handler")(
                partial(self._serve, *in_pieces)
            )
            for in_pieces, (name, kind) in METHODS.items()
        }
        # As a stream, it answers without reading what a stranger sends.
        self._refusal = grpc.stream_stream_rpc_method_handler(self._refuse)

    def service(self, details: Any) -> Any:
        method = self._methods.get(details.method)
        offered = dict(details.invocation_metadata).get("authorization")
        return method and (method if self._security.admits(offered) else self._refusal)

    def _refuse(self, _: Iterator[bytes], context: Any) -> None:
        self._metrics.refusals.inc()
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

    def _serve(self, long_request: bool, long_reply: bool, sent: Any, _: Any) -> Any:
        started, received = time.perf_counter(), 0
        try:
            data = wire.join_pieces(sent) if long_request else sent
            received = len(data)
            request = wire.decode(data)
            op, reply = request.op, wire.Encoded(self._handler(request))
        except grpc.RpcError:
            raise
        except Exception as error:
            op, reply = "error", wire.Encoded(wire.error_reply(error))
        self._metrics.record(op, time.perf_counter() - started, received, reply.size)
        if long_reply:
            return reply.pieces()
        if reply.size > wire.MESSAGE_BYTES_MAX:
            return wire.encode(wire.Message("too long", {"reply_bytes": reply.size}))
        return reply.whole()
