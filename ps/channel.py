"""A link to a server, over gRPC."""

from collections.abc import Callable, Iterable, Iterator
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


def pieces_of(data: bytes) -> Iterator[bytes]:
    """A long call as gRPC messages."""
    return (data[at : at + wire.PIECE_BYTES] for at in range(0, len(data), wire.PIECE_BYTES))


def join_pieces(pieces: Iterable[bytes]) -> bytearray:
    """The inverse of `pieces_of`, which stops at the limit of a call."""
    data = bytearray()
    for piece in pieces:
        wire.check_call_size(len(data) + len(piece))
        data += piece
    return data


def _is_long(request: Message, data: bytes) -> bool:
    # A request that does not foresee its long reply is told "too long", and comes again.
    longest: int = max(len(data), request.fields.get("reply_bytes", 0))
    return longest > wire.MESSAGE_BYTES_MAX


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
        self._unary = self._channel.unary_unary(f"/{wire.SERVICE}/Call")
        self._stream = self._channel.stream_stream(f"/{wire.SERVICE}/Stream")
        self._metadata = [("authorization", security.authorization)] if security.token else None

    def call(self, request: Message, seconds: float) -> Message:
        data = wire.encode(request)
        if _is_long(request, data):
            return self._start_stream(data, seconds)()
        return self._reply(partial(self._unary, data, seconds, self._metadata), data, seconds)

    def start(self, request: Message, seconds: float) -> Callable[[], Message]:
        data = wire.encode(request)
        if _is_long(request, data):
            return self._start_stream(data, seconds)
        future = self._unary.future(data, seconds, self._metadata)
        return partial(self._reply, future.result, data, seconds)

    def close(self) -> None:
        self._channel.close()

    def _start_stream(self, data: bytes, seconds: float) -> Callable[[], Message]:
        pieces = self._stream(pieces_of(data), seconds, self._metadata)
        return partial(self._reply, partial(join_pieces, pieces), data, seconds)

    def _reply(self, wait: Callable[[], bytes | bytearray], sent: bytes, seconds: float) -> Message:
        try:
            data = wait()
        except grpc.RpcError as error:
            details = error.details() or ""
            hopeless = any(sign in details for sign in _BAD_CERTIFICATE)
            if error.code() in _WORTH_RETRYING and not hopeless:
                raise UnreachableError(f"no answer from {self.label}: {details}") from None
            raise ClusterError(f"{self.label} refused the call: {details}") from None
        reply = wire.decode(data)
        return self._start_stream(sent, seconds)() if reply.op == "too long" else reply
