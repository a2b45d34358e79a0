"""The bodies of requests, and the JSON Schema that the OpenAPI page shows for them."""

import hashlib
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, Field

from backstory.data.spaces import Space, categories
from backstory.data.types import Array, Tree


class Message(BaseModel):
    """A misspelt field is refused: it would else pass for a reward of 0."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class Start(Message):
    """Begin an episode."""

    episode_id: str | None = Field(None, min_length=1, description="Default: a new one.")
    request_id: str | None = Field(
        None, min_length=1, description="Any unique text. It makes this call safe to repeat."
    )
    training_enabled: bool = Field(True, description="false: the best actions, and no learning.")
    inference: Literal["remote", "local"] = Field(
        "remote", description="local is for the Python client, which then uploads fragments."
    )


class Numbered(Message):
    """A call in an episode. Sent twice, it is answered twice and counted once."""

    episode_id: str
    step: int = Field(ge=0, lt=2**53, description="The actions taken in this episode so far.")

    def digest(self, *parts: Array | float | None) -> str:
        """What tells a repeated call from another one with the same step, given its content."""
        digest = hashlib.blake2b(f"{type(self).__name__} {self.step}".encode(), digest_size=12)
        for part in parts:
            digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
        return digest.hexdigest()


class Observed(Numbered):
    """Ask for the action at an observation."""

    observation: Any
    reward: float = Field(0.0, description="What the previous action earned.")


class Logged(Observed):
    """Record an action that was chosen elsewhere."""

    action: Any


class End(Observed):
    """End an episode at its final observation. The reply comes once it is on disk."""

    truncated: bool = Field(False, description="It was cut short, so its value is bootstrapped.")


class Pull(Message):
    """Get the weights, for the Python client's local inference."""

    have: str | None = Field(None, description="The tag of the weights that the client has.")
    observation: Any = Field(None, description="Primes the statistics if they have seen none.")
    episode_id: str | None = Field(None, description="An episode that is still being played.")


class Fragment(Numbered):
    """Upload steps from the Python client's local inference. The arrays' layout is private."""

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    state_rows: Any
    state: list[Any]
    terminated: bool
    truncated: bool


def request_schema(model: type[Message], observations: Space, actions: Space) -> Tree:
    """The schema of a message, with this server's spaces in it."""
    schema = model.model_json_schema()
    for name, space in (("observation", observations), ("action", actions)):
        if name in schema["properties"]:
            schema["properties"][name] = value_schema(space)
    return schema


def value_schema(space: Any) -> Tree:
    """The JSON form of a space's values. A Box's bounds are left out: envs often pass them."""
    if isinstance(space, spaces.Dict):
        children = {str(key): value_schema(child) for key, child in space.spaces.items()}
        return {"type": "object", "properties": children, "required": [*children]}
    if isinstance(space, spaces.Tuple):
        parts = [value_schema(child) for child in space.spaces]
        return {"type": "array", "prefixItems": parts, "minItems": len(parts)} if parts else {}
    schema: Tree = {"type": "number" if np.dtype(space.dtype).kind == "f" else "integer"}
    if not isinstance(space, spaces.Box):
        sizes, starts = categories(space)
        schema |= {"minimum": int(starts.min()), "maximum": int((starts + sizes).max()) - 1}
    for size in reversed(space.shape):
        schema = {"type": "array", "items": schema, "minItems": int(size), "maxItems": int(size)}
    return schema
