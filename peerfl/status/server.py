"""Serves the live page at / and the metrics at /metrics, and no file."""

import secrets
import socket
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import urlsplit

from peerfl.errors import InputError, PeerflError
from peerfl.network.addresses import Address, format_address
from peerfl.status import metrics
from peerfl.status.page import Page
from peerfl.status.state import RunState

PLAIN, HTML = "text/plain; charset=utf-8", "text/html; charset=utf-8"
POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; connect-src 'self'; "
    "script-src 'nonce-{}'; frame-ancestors 'none'"
)


class StatusServer(ThreadingHTTPServer):
    def __init__(self, run: RunState, address: Address) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            where = format_address(address)
            raise InputError(f"cannot serve on {where}: {error.strerror}") from None
        self.is_private = ip_address(self.socket.getsockname()[0]).is_loopback
        self.url = f"http://{format_address((address[0], self.server_address[1]))}/"
        self._host, self._run, self._page = address[0], run, Page()
        self._lock = threading.Lock()

    def answer(self, host: str, path: str, nonce: str) -> tuple[HTTPStatus, str, str]:
        """The status, the content type and the text."""
        if self.is_private and not self._is_our_name(host):
            return HTTPStatus.FORBIDDEN, PLAIN, f"this page answers only to {self.url}"
        if path not in ("/", "/metrics"):
            return HTTPStatus.NOT_FOUND, PLAIN, "there is only / and /metrics"
        with self._lock:
            try:
                self._run.refresh()
            except PeerflError as error:
                return HTTPStatus.SERVICE_UNAVAILABLE, PLAIN, str(error)
            if path == "/":
                return HTTPStatus.OK, HTML, self._page.render(self._run, nonce)
            return HTTPStatus.OK, metrics.CONTENT_TYPE, metrics.render(self._run)

    def _is_our_name(self, host: str) -> bool:
        """Whether a request's Host is ours. This check stops DNS rebinding."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or "localhost"
            return name in ("localhost", self._host) or ip_address(name).is_loopback
        return False


class _Handler(BaseHTTPRequestHandler):
    server: StatusServer
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):  # the reader has closed the tab
            super().handle()

    def do_GET(self) -> None:
        host, nonce = self.headers.get("Host", ""), secrets.token_hex(16)
        status, kind, text = self.server.answer(host, self.path.partition("?")[0], nonce)
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", POLICY.format(nonce))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *message: object) -> None:
        """Logs nothing, since an open page asks every two seconds."""
