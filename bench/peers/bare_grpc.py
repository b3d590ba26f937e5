"""gRPC with nothing behind it: it moves a step's bytes, and does no more."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import grpc

from bench.replay import require

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.so_reuseport", 0),
    ("grpc.enable_http_proxy", 0),
    ("SingleThreadedUnaryStream", 1),
]
_PIECE_BYTES = 2**20


@functools.lru_cache(maxsize=16)
def _payload(size: int) -> bytes:
    return b"\1" * size


def _pieces(size: int) -> Iterator[bytes]:
    return (_payload(min(_PIECE_BYTES, size - at)) for at in range(0, size, _PIECE_BYTES))


def _wanted(request: bytes) -> int:
    return int.from_bytes(request[:8], "little")


class Server:
    """Answers a request with as many bytes as its first eight ask for, whole or in pieces."""

    def __init__(self) -> None:
        methods = {
            "Call": grpc.unary_unary_rpc_method_handler(lambda sent, _: _payload(_wanted(sent))),
            "Download": grpc.unary_stream_rpc_method_handler(lambda s, _: _pieces(_wanted(s))),
            "Upload": grpc.stream_unary_rpc_method_handler(lambda s, _: b"%d" % sum(map(len, s))),
        }
        handler = grpc.method_handlers_generic_handler("bare", methods)
        self._server = grpc.server(ThreadPoolExecutor(2), [handler], options=_OPTIONS)
        self._port: int = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def address(self) -> str:
        """Where it listens."""
        return f"127.0.0.1:{self._port}"


def time_steps(
    address: str, id_bytes: int, row_bytes: int, steps: int, *, in_pieces: bool
) -> list[float]:
    """The seconds to send ids and get rows, then to send ids and gradients, after a warm-up."""
    pull = row_bytes.to_bytes(8, "little") + _payload(id_bytes)
    push = bytes(8) + _payload(id_bytes + row_bytes)
    seconds = []
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        call = channel.unary_unary("/bare/Call")
        download, upload = (
            channel.unary_stream("/bare/Download"),
            channel.stream_unary("/bare/Upload"),
        )
        for _ in range(2 * steps):
            started = perf_counter()
            received = sum(map(len, download(pull) if in_pieces else [call(pull)]))
            upload(_pieces(len(push))) if in_pieces else call(push)
            seconds.append(perf_counter() - started)
            require(received == row_bytes, "the whole reply arrives")
    return seconds[steps:]
