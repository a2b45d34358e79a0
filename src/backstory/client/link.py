"""One HTTP/1.1 connection. `http.client` would take longer over a call than the policy does."""

import socket
import ssl
from contextlib import suppress

_LINE_BYTES = 8192


class Link:
    """Any failure is an `OSError`, after which the link must be closed."""

    def __init__(self, host: str, port: int, timeout: float, tls: ssl.SSLContext | None) -> None:
        plain = socket.create_connection((host, port), timeout)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = plain if tls is None else tls.wrap_socket(plain, server_hostname=host)
        self._reader = self._socket.makefile("rb")

    def exchange(self, request: bytes) -> tuple[int, dict[bytes, bytes], bytes]:
        """Send a whole request. Returns the reply's status, headers in lower case, and body."""
        # A server that refuses a large body may have answered already.
        with suppress(BrokenPipeError, ConnectionResetError):
            self._socket.sendall(request)
        try:
            status, headers = int(self._line().split()[1]), self._headers()
            if headers.get(b"transfer-encoding") == b"chunked":  # as a proxy may send it
                chunks = []
                while size := int(self._line().partition(b";")[0], 16):
                    chunks.append(self._exactly(size + 2)[:-2])
                self._headers()
                return status, headers, b"".join(chunks)
            if b"content-length" in headers:
                return status, headers, self._exactly(int(headers[b"content-length"]))
            return status, {**headers, b"connection": b"close"}, self._reader.read()
        except (IndexError, ValueError, OverflowError, MemoryError):
            raise ConnectionError("the answer is not HTTP") from None

    def _headers(self) -> dict[bytes, bytes]:
        headers = {}
        while line := self._line():
            name, _, value = line.lower().partition(b":")
            headers[name] = value.strip()
        return headers

    def _line(self) -> bytes:
        line = self._reader.readline(_LINE_BYTES)
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection was closed before the answer")
        return line.strip()

    def _exactly(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) != size:
            raise ConnectionError("the connection was closed within the answer")
        return data

    def close(self) -> None:
        """Close the socket."""
        self._reader.close()
        self._socket.close()
