"""Who may talk to a server: anyone on loopback; elsewhere, holders of the token, over TLS."""

import hmac
import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

TOKEN_VARIABLE = "EMBERVAULT_TOKEN"
CA_VARIABLE = "EMBERVAULT_TLS_CA"

_TOKEN = re.compile(r"[!-~]{16,1024}")
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})", re.ASCII)

FilePath = str | os.PathLike[str]


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach `host`. No name but `localhost` is trusted to be so."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `HOST:PORT`."""
    match = _ADDRESS.fullmatch(address.strip())
    if match is None or not 0 < int(match[2]) < 2**16:
        raise ValueError(f"an address must be HOST:PORT, not {address[:80]!r}")
    return match[1].strip("[]"), int(match[2])


def join_address(host: str, port: int) -> str:
    """The inverse of `split_address`."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class Security:
    """A token and PEM files: `cert` and `key` for a server, `ca` for a client."""

    token: str | None = field(default=None, repr=False)
    cert: Path | None = None
    key: Path | None = None
    ca: Path | None = None

    def __post_init__(self) -> None:
        if self.token is not None and not _TOKEN.fullmatch(self.token):
            raise ValueError("the token must be 16 to 1024 visible ASCII characters")
        if (self.cert is None) != (self.key is None):
            raise ValueError("TLS needs both a certificate and its key")

    @classmethod
    def load(
        cls,
        *,
        token: str | None = None,
        token_file: FilePath | None = None,
        cert: FilePath | None = None,
        key: FilePath | None = None,
        ca: FilePath | None = None,
    ) -> Self:
        """Take what is not given from `EMBERVAULT_TOKEN` and `EMBERVAULT_TLS_CA`."""
        if token_file is not None:
            token = Path(token_file).read_text("utf-8-sig")
        if token is None:
            token = os.environ.get(TOKEN_VARIABLE) or None
        files = (cert, key, ca or os.environ.get(CA_VARIABLE))
        return cls(token and token.strip(), *(Path(file) if file else None for file in files))

    def check_listening(self, host: str) -> None:
        """Refuse to listen beyond loopback without both TLS and a token."""
        if not (is_loopback(host) or (self.cert and self.token)):
            raise ValueError(
                f"listening on {host!r} needs TLS (--tls-cert and --tls-key) and a token "
                f"({TOKEN_VARIABLE} or --token-file)"
            )

    def check_dialling(self, host: str) -> None:
        """Refuse to send anything beyond loopback without both TLS and a token."""
        if not (is_loopback(host) or (self.ca and self.token)):
            raise ValueError(
                f"a server on {host!r} needs TLS (ca= or {CA_VARIABLE}) and a token "
                f"(token= or {TOKEN_VARIABLE})"
            )

    @property
    def authorization(self) -> str | None:
        """The value of the `authorization` header that a client sends."""
        return self.token and f"Bearer {self.token}"

    def admits(self, authorization: str | None) -> bool:
        """Whether a request with this `authorization` header may go on."""
        if self.authorization is None:
            return True
        offered = (authorization or "").encode(errors="replace")
        return hmac.compare_digest(offered, self.authorization.encode())
