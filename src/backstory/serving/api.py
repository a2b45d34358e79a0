"""The routes, who may use them, and their OpenAPI description."""

import hmac
import math
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.types import ASGIApp, Receive, Scope, Send

from backstory.client import wire
from backstory.data.types import Tree
from backstory.errors import InputError, warn
from backstory.serving import messages
from backstory.serving.address import is_loopback
from backstory.serving.bodies import Bodies, Body, kind_of
from backstory.serving.desk import Desk
from backstory.serving.limits import STATUS, Refusal

Handler = Callable[[Any], Awaitable[Tree]]
_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_ERROR = {"error": {"enum": [*STATUS]}, "message": _TEXT}
_HEADERS = {"unauthorized": {"WWW-Authenticate": "Bearer"}, "queue_full": {"Retry-After": "1"}}


def build_app(desk: Desk, token: str | None) -> ASGIApp:
    """The application. Only the health route and the API's description are open to all."""
    app = FastAPI(title="Backstory policy server", version="1", redoc_url=None)
    policy = desk.actors.policy
    bodies = Bodies(desk.limits, sum(math.prod(leaf.shape) for leaf in policy.observations.leaves))

    endpoints: dict[tuple[str, str], Callable[[Request], Awaitable[Response]]] = {}

    def add(
        name: str, model: type[messages.Message] | None, handler: Handler, **reply: Tree
    ) -> None:
        async def endpoint(request: Request) -> Response:
            body = Body(bodies)
            try:
                if name != "health":
                    _admit(request, token)
                result = await handler(model and await bodies.read(request, model, body))
            except Refusal as refusal:
                return _refuse(refusal)
            except InputError as error:
                return _refuse(Refusal("invalid", str(error)))
            except Exception as error:
                # The desk stops the server if it was changing anything. This was only reading.
                warn(f"{name} failed on a request: {error!r:.200}")
                return _refuse(Refusal("internal", "the server could not read this request"))
            finally:
                body.release()
            kind = kind_of(request) or wire.JSON
            return Response(wire.encode(result, kind), media_type=kind)

        extra: Tree = {} if name == "health" or token is None else {"security": [{"token": []}]}
        if model is not None:
            schema = messages.request_schema(model, policy.observation_space, policy.action_space)
            content = {kind: {"schema": schema} for kind in (wire.JSON, wire.MSGPACK)}
            extra["requestBody"] = {"required": True, "content": content}
        method = "GET" if model is None else "POST"
        endpoints[method, f"/v1/{name}"] = endpoint
        app.add_api_route(
            f"/v1/{name}",
            endpoint,
            methods=[method],
            name=name,
            operation_id=name,
            description=(model or handler).__doc__,
            responses={200: _described("Done.", reply), "4XX": _described("Refused.", _ERROR)},
            openapi_extra=extra,
        )

    async def health(_: None) -> Tree:
        """Whether the server takes calls. It needs no token."""
        desk.require_running()
        return {"status": "ok"}

    async def info(_: None) -> Tree:
        """The spaces and the algorithm."""
        return desk.info()

    async def status(_: None) -> Tree:
        """The ledger of steps, and the last report."""
        return desk.status()

    action = messages.value_schema(policy.action_space)
    ledger = ("received_steps", "consumed_steps", "pending_steps", "dropped_steps")
    add("get_action", messages.Observed, desk.act, action=action, version=_INTEGER)
    add("start_episode", messages.Start, desk.start_episode, episode_id=_TEXT)
    add("log_action", messages.Logged, desk.act, action=action, version=_INTEGER)
    add("end_episode", messages.End, desk.end_episode, ended={"type": "boolean"})
    add("weights", messages.Pull, desk.weights, tag=_TEXT)
    add("fragments", messages.Fragment, desk.fragments, tag=_TEXT)
    add("health", None, health, status=_TEXT)
    add("info", None, info, algo=_TEXT, observation_space={}, action_space={})
    add("status", None, status, **dict.fromkeys(ledger, _INTEGER))

    description = get_openapi(title=app.title, version=app.version, routes=app.routes)
    if token is not None:
        schemes = {"token": {"type": "http", "scheme": "bearer"}}
        description.setdefault("components", {})["securitySchemes"] = schemes
    app.openapi = lambda: description  # type: ignore[method-assign]

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        # The endpoints need nothing of FastAPI's layers, which take as long as the policy does.
        endpoint = endpoints.get((scope["method"], scope["path"]))
        answer: ASGIApp = app if endpoint is None else await endpoint(Request(scope, receive))
        await answer(scope, receive, send)

    return dispatch


def _described(text: str, properties: Tree) -> Tree:
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return {"description": text, "content": {wire.JSON: {"schema": schema}}}


def _admit(request: Request, token: str | None) -> None:
    if token is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), token.encode())
        if scheme.lower() != "bearer" or not matches:
            raise Refusal(
                "unauthorized", "the token is missing or wrong: Authorization: Bearer ..."
            )
        return
    # A web page can point its own name at 127.0.0.1, but it cannot hide that name.
    host = request.headers.get("host", "localhost")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(name):
        raise Refusal("foreign_host", "without a token, the Host header must be a loopback address")


def _refuse(refusal: Refusal) -> Response:
    content = wire.encode({"error": refusal.code, "message": str(refusal)}, wire.JSON)
    headers = {"Connection": "close"} if refusal.code == "stalled" else _HEADERS.get(refusal.code)
    return Response(content, STATUS[refusal.code], headers, wire.JSON)
