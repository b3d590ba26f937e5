"""The control API's HTTP server."""

import socket
import threading
from contextlib import ExitStack
from typing import Self

import uvicorn

from embervault.ps.security import FilePath, Security, join_address
from embervault.ps.serving.api import build_api
from embervault.ps.serving.directory import Addresses, Directory
from embervault.ps.serving.fleet import Fleet
from embervault.ps.serving.roots import ModelRoot

_STATUS_SECONDS = 2.0
_DRAIN_SECONDS = 10


class Controller:
    """Serves the REST API for `nodes`, from its creation until `close()`.

    Models may come only from under `model_root`. `security` serves both ways: its token and
    certificate guard this port, and its token and authority reach the nodes.
    """

    def __init__(
        self,
        nodes: Addresses,
        model_root: FilePath,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        security: Security | None = None,
    ) -> None:
        security = security or Security()
        security.check_listening(host)
        root = ModelRoot(str(model_root))
        with ExitStack() as stack:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = stack.enter_context(socket.create_server((host, port), family=family))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            fleet = Fleet(stack.enter_context(Directory(nodes, security, _STATUS_SECONDS)), root)
            stack.callback(fleet.close)
            config = uvicorn.Config(
                build_api(fleet, security),
                ssl_certfile=security.cert,
                ssl_keyfile=security.key,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
            config.load()  # Reads the certificate here, where the caller sees a failure.
            self._server = uvicorn.Server(config)
            self._thread = threading.Thread(
                target=self._server.run, args=([listener],), daemon=True
            )
            self._thread.start()
            self.address = join_address(host, listener.getsockname()[1])
            self.url = f"{'https' if security.cert else 'http'}://{self.address}"
            self._resources = stack.pop_all()

    def close(self) -> None:
        """Finish the requests in progress, and stop. The nodes go on serving."""
        self._server.should_exit = True
        self._thread.join()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
