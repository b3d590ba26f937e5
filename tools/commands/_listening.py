"""Options of the commands that listen on a port."""

from pathlib import Path
from typing import Annotated

import typer

Host = Annotated[
    str, typer.Option(help="Where to listen. Anything but loopback needs TLS and a token.")
]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
TlsCert = Annotated[
    Path | None, typer.Option("--tls-cert", metavar="PEM", help="The server's certificate chain.")
]
TlsKey = Annotated[Path | None, typer.Option("--tls-key", metavar="PEM", help="Its private key.")]
TokenFile = Annotated[
    Path | None,
    typer.Option(
        "--token-file",
        metavar="FILE",
        help="Holds the token that clients must give. [default: $EMBERVAULT_TOKEN]",
    ),
]
