"""HTTP with timeouts and retries. Every request of the API is safe to repeat."""

import os
import random
import re
import ssl
import time
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from backstory.client import wire
from backstory.client.link import Link
from backstory.errors import InputError, RunError

# A stalled body, a full queue, and what a proxy says while the server is away.
_PASSING = (408, 429, 502, 503, 504)
_PORTS = {"http": 80, "https": 443}
_SMALL_BYTES = 512


class RequestError(RunError):
    """The server refused a call, or could not be reached.

    Attributes:
        code: the API's name for the cause, or `unreachable`.
    """

    def __init__(self, message: str, code: str = "unreachable") -> None:
        super().__init__(message)
        self.code = code


class Connection:
    """Keeps sockets open between calls. Threads may call at once: each takes its own."""

    def __init__(
        self, url: str, token: str | None, timeout_seconds: float, retries: int, ca_file: str | None
    ) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port or _PORTS.get(parts.scheme, 0)
            if parts.scheme not in _PORTS or not self._host or not re.fullmatch("[!-~]+", url):
                raise ValueError("it should be such as http://127.0.0.1:9900")
        except (TypeError, ValueError) as error:
            raise InputError(f"the server's url cannot be used: {error}") from None
        if token is not None and not (token.isascii() and token.isprintable()):
            raise InputError("the token should be printable ASCII, without a line break")
        if ca_file is not None and parts.scheme != "https":
            raise InputError("ca_file has no effect here: it needs an https:// url")
        try:
            secure = parts.scheme == "https"
            self._tls = ssl.create_default_context(cafile=ca_file) if secure else None
        except OSError as error:
            raise InputError(f"cannot read ca_file {ca_file}: {error}") from None
        self._name, self._prefix = parts.netloc.rpartition("@")[2], parts.path.rstrip("/")
        self._timeout, self._retries = timeout_seconds, retries
        self._kind = wire.MSGPACK if find_spec("msgpack") else wire.JSON
        self._headers = f"Host: {self._name}\r\nContent-Type: {self._kind}\r\n"
        if token:
            self._headers += f"Authorization: Bearer {token}\r\n"
        self._idle: list[Link] = []
        self._process = os.getpid()
        self._jitter = random.Random()
        self.compress = False

    def call(self, route: str, message: dict[str, Any] | None = None) -> dict[str, Any]:
        """GET a route or, with a `message`, POST to it."""
        request = self._request(route, message)
        attempt = 0
        while True:
            try:
                status, reply = self._exchange(request)
            except ssl.SSLCertVerificationError as error:
                cause = f"{error.verify_message}; ca_file names a certificate to trust"
                raise RequestError(f"{self._name} cannot be verified: {cause}") from None
            except OSError as error:
                cause = f"{type(error).__name__}: {error}"
                failure = RequestError(f"{route}: no answer from {self._name} ({cause})")
            else:
                if status == 200 and reply:
                    return reply
                cause = reply.get("message", "the answer is not a Backstory server's")
                failure = RequestError(
                    f"{route}: {cause} (HTTP {status})", str(reply.get("error", "unreachable"))
                )
                if status not in _PASSING or failure.code == "stopped":
                    raise failure
            if attempt == self._retries:
                raise failure
            time.sleep(min(0.05 * 2 ** min(attempt, 6), 2) * self._jitter.uniform(0.5, 1))
            attempt += 1

    def _request(self, route: str, message: dict[str, Any] | None) -> bytes:
        target = f"{self._prefix}/v1/{route} HTTP/1.1\r\n{self._headers}"
        if message is None:
            return f"GET {target}\r\n".encode()
        body = wire.encode(message, self._kind)
        if self.compress and len(body) > _SMALL_BYTES:
            body, target = wire.compress(body), f"{target}Content-Encoding: lz4\r\n"
        return f"POST {target}Content-Length: {len(body)}\r\n\r\n".encode() + body

    def _exchange(self, request: bytes) -> tuple[int, dict[str, Any]]:
        link, was_idle = self._take()
        try:
            status, headers, content = link.exchange(request)
        except BaseException as error:
            # The others are as likely to be dead, and each would use up a retry.
            link.close()
            self.close()
            if was_idle and isinstance(error, ConnectionError):  # It was merely kept too long.
                return self._exchange(request)
            raise
        if headers.get(b"connection") == b"close":
            link.close()
        else:
            self._idle.append(link)
        kind = wire.MSGPACK if headers.get(b"content-type") == wire.MSGPACK.encode() else wire.JSON
        try:
            reply = wire.decode(content, kind)
        except ValueError:
            reply = None
        return status, reply if isinstance(reply, dict) else {}

    def _take(self) -> tuple[Link, bool]:
        if self._process != os.getpid():  # A forked child must not talk on its parent's sockets.
            self._process, self._idle = os.getpid(), []
        try:
            return self._idle.pop(), True
        except IndexError:
            return Link(self._host, self._port, self._timeout, self._tls), False

    def close(self) -> None:
        """Close the idle sockets. A later call opens a new one."""
        idle, self._idle = self._idle, []
        for link in idle:
            link.close()
