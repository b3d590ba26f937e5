"""gRPC with nothing behind it: it moves a step's bytes, and does no more."""

import functools
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import grpc

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)]


@functools.lru_cache(maxsize=64)
def _payload(size: int) -> bytes:
    return b"\1" * size


class Server:
    """Answers each request with as many bytes as its first eight ask for."""

    def __init__(self) -> None:
        method = grpc.unary_unary_rpc_method_handler(
            lambda request, _: _payload(int.from_bytes(request[:8], "little"))
        )
        handler = grpc.method_handlers_generic_handler("bare", {"Call": method})
        self._server = grpc.server(ThreadPoolExecutor(2), [handler], options=_OPTIONS)
        self._port: int = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def address(self) -> str:
        """Where it listens."""
        return f"127.0.0.1:{self._port}"


def time_steps(address: str, id_bytes: int, row_bytes: int, steps: int) -> list[float]:
    """The seconds to send ids and get rows, then to send ids and gradients, after a warm-up."""
    pull = row_bytes.to_bytes(8, "little") + _payload(id_bytes)
    push = bytes(8) + _payload(id_bytes + row_bytes)
    seconds = []
    with grpc.insecure_channel(address, [*_OPTIONS, ("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/bare/Call")
        for _ in range(2 * steps):
            started = perf_counter()
            rows, _ = call(pull), call(push)
            seconds.append(perf_counter() - started)
            if len(rows) != row_bytes:
                raise AssertionError("the reply is cut short")
    return seconds[steps:]
