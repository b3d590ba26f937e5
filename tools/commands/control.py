"""`embervault control`."""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from embervault.tools.commands._listening import Host, Port, TlsCert, TlsKey, TokenFile
from embervault.tools.console import say


def control(
    nodes: Annotated[
        list[str], typer.Argument(metavar="HOST:PORT...", help="The replica servers.")
    ],
    model_root: Annotated[
        str, typer.Option(metavar="URL", help="Models may be loaded from under this.")
    ],
    host: Host = "127.0.0.1",
    port: Port = 7080,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: Annotated[
        Path | None,
        typer.Option(metavar="PEM", help="Vouches for the nodes. [default: $EMBERVAULT_TLS_CA]"),
    ] = None,
    token_file: TokenFile = None,
) -> None:
    """Serve the REST API that loads models on replicas, and drains them."""
    from embervault.ps.launch import LISTENING
    from embervault.ps.security import Security
    from embervault.ps.serving import Controller

    security = Security.load(token_file=token_file, cert=tls_cert, key=tls_key, ca=tls_ca)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        Controller(nodes, model_root, host=host, port=port, security=security) as controller,
        suppress(KeyboardInterrupt),
    ):
        say(LISTENING + controller.address)
        say(f"the API's page is {controller.url}/docs")
        while True:
            time.sleep(0.1)
