"""A link to a server, over gRPC."""

from collections.abc import Callable, Iterator
from functools import partial

import grpc

from embervault.ps import wire
from embervault.ps.errors import ClusterError, UnreachableError
from embervault.ps.links import Link
from embervault.ps.security import Security, join_address, split_address
from embervault.ps.wire import Message

LIMITS = [
    ("grpc.max_receive_message_length", wire.MESSAGE_BYTES_MAX),
    ("grpc.max_send_message_length", wire.MESSAGE_BYTES_MAX),
    # Pings find a peer that vanished without closing its connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_OPTIONS = [
    *LIMITS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("SingleThreadedUnaryStream", 1),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),
    # A restarted server is found at once, also under a new IP address.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]
_WORTH_RETRYING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
}
_BAD_CERTIFICATE = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification", "not in peer certificate")


METHODS = {
    (False, False): ("Call", "unary_unary"),
    (False, True): ("Download", "unary_stream"),
    (True, False): ("Upload", "stream_unary"),
    (True, True): ("Stream", "stream_stream"),
}
"""The method and its kind, by whether the request and the reply travel in pieces."""


class GrpcLink(Link):
    """Connects at its first call, and again whenever the connection breaks."""

    def __init__(self, address: str, security: Security) -> None:
        host, port = split_address(address)
        security.check_dialling(host)
        self.label = join_address(host, port)
        target = f"dns:///{self.label}"
        if security.ca:
            credentials = grpc.ssl_channel_credentials(security.ca.read_bytes())
            self._channel = grpc.secure_channel(target, credentials, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        self._methods = {
            in_pieces: getattr(self._channel, kind)(f"/{wire.SERVICE}/{name}")
            for in_pieces, (name, kind) in METHODS.items()
        }
        self._metadata = [("authorization", security.authorization)] if security.token else None

    def call(self, request: Message, seconds: float) -> Message:
        return self._send(request, seconds, at_once=False)()

    def start(self, request: Message, seconds: float) -> Callable[[], Message]:
        return self._send(request, seconds, at_once=True)

    def close(self) -> None:
        self._channel.close()

    def _send(self, request: Message, seconds: float, *, at_once: bool) -> Callable[[], Message]:
        encoded = wire.Encoded(request)
        long_request = encoded.size > wire.PIECE_BYTES
        long_reply = request.fields.get("reply_bytes", 0) > wire.PIECE_BYTES
        method = self._methods[long_request, long_reply]
        arguments = encoded.pieces() if long_request else encoded.whole(), seconds, self._metadata
        receive: Callable[[], bytes | memoryview]
        if long_reply:
            receive = partial(_download, method(*arguments))
        else:
            receive = method.future(*arguments).result if at_once else partial(method, *arguments)
        return partial(self._reply, receive, request, seconds)

    def _reply(
        self, receive: Callable[[], bytes | memoryview], request: Message, seconds: float
    ) -> Message:
        try:
            reply = wire.decode(receive())
        except grpc.RpcError as error:
            details = error.details() or ""
            hopeless = any(sign in details for sign in _BAD_CERTIFICATE)
            if error.code() in _WORTH_RETRYING and not hopeless:
                raise UnreachableError(f"no answer from {self.label}: {details}") from None
            raise ClusterError(f"{self.label} refused the call: {details}") from None
        if reply.op == "too long":  # The request did not foresee its reply's size.
            return self.call(request._replace(fields={**request.fields, **reply.fields}), seconds)
        return reply


def _download(pieces: Iterator[bytes]) -> memoryview:
    data = wire.join_pieces(pieces)
    next(pieces, None)  # A stream that is dropped before its end is cancelled.
    return data
