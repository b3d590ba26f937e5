"""Who may use the control API: the servers' rule, and no web page of another origin."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from embervault.ps.security import Security, is_loopback

BODY_BYTES_MAX = 4 * 2**20

_PUBLIC = ("/docs", "/openapi.json")  # They hold no data, and a browser opens them without a token.


def problem(status: int, text: str) -> JSONResponse:
    """An error's answer."""
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"error": text}, status, headers)


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


class Guard:
    """Refuses a request by its headers, before any of its body is read."""

    def __init__(self, app: ASGIApp, security: Security) -> None:
        self._app, self._security = app, security

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        # Without a token, a page could point its own name at this machine and pass as our origin.
        if self._security.token is None and not _names_loopback(host):
            return problem(403, "without a token, use the host name localhost or 127.0.0.1")
        if scope["method"] == "GET" and scope["path"].startswith(_PUBLIC):
            return None
        foreign = headers.get("origin") not in (None, f"http://{host}", f"https://{host}")
        if foreign or headers.get("sec-fetch-site") not in (None, "same-origin", "none"):
            return problem(403, "a web page of another origin may not use this API")
        if not self._security.admits(headers.get("authorization")):
            return problem(401, "the token is missing or wrong")
        if "transfer-encoding" in headers:
            return problem(411, "send the body with a Content-Length")
        if int(headers.get("content-length", 0)) > BODY_BYTES_MAX:
            return problem(413, f"a body may have {BODY_BYTES_MAX} bytes at most")
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and kind != "application/json":
            return problem(415, "send the body with Content-Type: application/json")
        return None
