"""uvicorn's HTTP/1.1, for clients that offer to upgrade to HTTP/2, as Java's does by default.

Its parser skips the body of such a request. So the offer is taken out, and the request is parsed again.
uvicorn has no public hook for this, so pyproject.toml bounds its version.
"""

import sys
from typing import cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class NeverUpgrading(HttpToolsProtocol):
    def data_received(self, data: bytes) -> None:
        self._received = data
        super().data_received(data)
        self._received = b""

    def _should_upgrade(self) -> bool:
        """If so, uvicorn starts no request, and calls the method below when the parser stops after the headers."""
        return self._get_upgrade() is not None

    def handle_websocket_upgrade(self) -> None:
        (offset,) = cast(httptools.HttpParserUpgrade, sys.exception()).args
        request = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = (b"%b: %b" % header for header in self.headers if header[0] != b"upgrade")
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([request, *headers, b"", self._received[offset:]]))
