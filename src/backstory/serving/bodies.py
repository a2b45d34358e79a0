"""Reads a request's body within the limits of size and time, and turns it into a message."""

import asyncio
from typing import TypeVar

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from backstory.client import wire
from backstory.serving.limits import Limits, Refusal
from backstory.serving.messages import Message

Model = TypeVar("Model", bound=Message)
_KINDS = {wire.JSON: wire.JSON, wire.MSGPACK: wire.MSGPACK, "application/x-msgpack": wire.MSGPACK}
# About what a decoded value takes in memory.
_VALUE_BYTES = 64


def kind_of(request: Request) -> str | None:
    """The request's format, if it is one of ours."""
    return _KINDS.get(request.headers.get("content-type", "").partition(";")[0].strip().lower())


class Body:
    """The bytes of one request, which count against the buffer until `release`."""

    def __init__(self, bodies: "Bodies") -> None:
        self._bodies, self.size = bodies, 0

    def grow(self, size: int) -> None:
        """Count more bytes, or refuse them. A lone request may always use `max_body_bytes`."""
        bodies = self._bodies
        bodies.held_bytes, self.size = bodies.held_bytes + size, self.size + size
        if bodies.held_bytes > max(bodies.limits.max_buffered_bytes, bodies.limits.max_body_bytes):
            limit = bodies.limits.name("max_buffered_bytes")
            raise Refusal("queue_full", f"requests in progress fill {limit}; repeat the call")

    def release(self) -> None:
        """The request has been answered."""
        self._bodies.held_bytes -= self.size
        self.size = 0


class Bodies:
    """`observation_size` values are always allowed, however small they are on the wire."""

    def __init__(self, limits: Limits, observation_size: int) -> None:
        self.limits, self.held_bytes = limits, 0
        self._most_values = max(limits.max_body_bytes // _VALUE_BYTES, 3 * observation_size + 1000)

    async def read(self, request: Request, model: type[Model], body: Body) -> Model:
        """The validated message, or a refusal."""
        # A web page can post other types to loopback without the browser asking first.
        if (kind := kind_of(request)) is None:
            wanted = f"{wire.JSON} or {wire.MSGPACK}"
            raise Refusal("unsupported_type", f"Content-Type should be {wanted}")
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "lz4"):
            raise Refusal("unsupported_type", "Content-Encoding should be lz4, or absent")
        try:
            content = await self._receive(request, body)
            if encoding == "lz4":
                content = wire.decompress(content, self.limits.max_body_bytes)
                body.grow(max(0, len(content) - body.size))
            data = wire.decode(content, kind, self._most_values)
        except wire.TooLargeError as error:
            limit = self.limits.name("max_body_bytes")
            raise Refusal("too_large", f"the body does not fit {limit}: {error}") from None
        except ValueError as error:
            cause = str(error)[:200] or type(error).__name__
            raise Refusal("malformed", f"the body is not valid {kind}: {cause}") from None
        try:
            return model.model_validate(data)
        except ValidationError as error:
            problem = error.errors(include_input=False, include_url=False)[0]
            place = ".".join(map(str, problem["loc"]))[:80] or "the body"
            raise Refusal("invalid", f"{place}: {problem['msg']}") from None

    async def _receive(self, request: Request, body: Body) -> bytes:
        most, chunks = self.limits.max_body_bytes, []
        if int(request.headers.get("content-length", 0)) > most:
            raise wire.TooLargeError("its Content-Length is larger")
        loop, patience = asyncio.get_running_loop(), self.limits.request_timeout_seconds
        try:
            async with asyncio.timeout(patience) as deadline:
                async for chunk in request.stream():
                    if body.size + len(chunk) > most:
                        raise wire.TooLargeError("it is longer")
                    chunks.append(chunk)
                    body.grow(len(chunk))
                    # A large body gets time for as long as it flows, but a trickle does not.
                    if body.size >> 16 > (body.size - len(chunk)) >> 16:
                        deadline.reschedule(loop.time() + patience)
        except (TimeoutError, ClientDisconnect):
            limit = self.limits.name("request_timeout_seconds")
            raise Refusal("stalled", f"the body stalled for {limit}") from None
        return b"".join(chunks)
