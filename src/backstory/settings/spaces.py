"""Spaces as settings: Gymnasium objects, JSON or short text, all kept as JSON."""

import ast
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces
from pydantic import BeforeValidator

from backstory.errors import InputError
from backstory.settings.files import parse_json

Space = spaces.Space[Any]

_ARGUMENTS = {
    "box": ("low", "high", "shape", "dtype"),
    "discrete": ("n",),
    "multidiscrete": ("nvec",),
    "multibinary": ("n",),
    "dict": ("spaces",),
    "tuple": ("spaces",),
}


def space_to_json(space: Any) -> dict[str, Any]:
    """A space as strict JSON data: infinite bounds are the strings "inf" and "-inf"."""
    if isinstance(space, spaces.Dict):
        children = {key: space_to_json(child) for key, child in space.spaces.items()}
        if all(isinstance(key, str) for key in children):
            return {"type": "Dict", "spaces": children}
        return {"type": "Dict", "spaces": [list(item) for item in children.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(child) for child in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    fields: dict[str, Any]
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
        fields = {"type": "Box", **bounds, "shape": list(space.shape)}
    elif isinstance(space, spaces.Discrete):
        fields = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        fields = {"type": "MultiDiscrete", "nvec": space.nvec.tolist()}
        fields["start"] = space.start.tolist()
    else:
        raise InputError(f"the space {space} cannot be saved")
    return {**fields, "dtype": np.dtype(space.dtype).name}


def _bound_to_json(bound: Any) -> Any:
    uniform = bound.size > 0 and bool((bound == bound.flat[0]).all())
    values = np.asarray(bound.flat[0] if uniform else bound)
    if values.dtype.kind == "b":
        values = values.astype(np.int64)
    plain = values.astype(object)
    plain[np.isposinf(values)], plain[np.isneginf(values)] = "inf", "-inf"
    return plain.tolist()


def space_from_json(data: Any) -> Space:
    """The inverse of `space_to_json`. `dtype`, `start`, and a Box's bounds may be left out."""
    try:
        fields = dict(data)
        kind = str(fields.pop("type")).lower()
        if kind == "dict":
            children = dict(fields["spaces"]).items()
            return spaces.Dict([(key, space_from_json(child)) for key, child in children])
        if kind == "tuple":
            return spaces.Tuple([space_from_json(child) for child in fields["spaces"]])
        if kind == "box":
            return _box_from_json(**fields)
        if kind == "discrete":
            if fields.get("dtype") == "int64":  # the only one that Gymnasium 1.2.0 knows
                del fields["dtype"]
            return spaces.Discrete(**fields)
        if kind == "multidiscrete":
            return spaces.MultiDiscrete(**fields)
        if kind == "multibinary":
            return spaces.MultiBinary(**fields)
        raise ValueError("type should be Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple")
    except InputError:
        raise
    except (AssertionError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{str(data)[:200]} does not describe a space: {cause}") from None


def _box_from_json(
    low: Any = "-inf", high: Any = "inf", shape: Any = None, dtype: str = "float32"
) -> Space:
    kind = np.dtype(dtype)
    bounds = [np.array(bound, dtype=object).astype(kind) for bound in (low, high)]
    shape = np.broadcast_shapes(*(b.shape for b in bounds)) if shape is None else tuple(shape)
    lows, highs = (np.broadcast_to(bound, shape).copy() for bound in bounds)
    return spaces.Box(lows, highs, shape, kind.type)


def _from_syntax(node: ast.expr | None) -> Any:
    """The JSON that an expression such as `Box(-inf, inf, (4,))` stands for. Nothing is run."""
    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.Name(id=word) | ast.Attribute(attr=word):
            return float(word) if word == "inf" else word
        case ast.UnaryOp(op=ast.USub()):
            return -_from_syntax(node.operand)
        case ast.List() | ast.Tuple():
            return [_from_syntax(item) for item in node.elts]
        case ast.Dict():
            return dict(
                zip(map(_from_syntax, node.keys), map(_from_syntax, node.values), strict=True)
            )
        case ast.Call():
            kind = _from_syntax(node.func).lower()
            given = [_from_syntax(argument) for argument in node.args]
            named = {keyword.arg: _from_syntax(keyword.value) for keyword in node.keywords}
            if kind == "dict" and not given:
                given, named = [named], {}
            if kind == "tuple" and not (len(given) == 1 and isinstance(given[0], list)):
                given = [given]
            names = _ARGUMENTS[kind][: len(given)]
            return {"type": kind, **dict(zip(names, given, strict=True)), **named}
    raise ValueError


def _from_text(text: str) -> Any:
    if text.startswith("{"):
        return parse_json(text)
    try:
        data = _from_syntax(ast.parse(text, mode="eval").body)
    except (AttributeError, KeyError, RecursionError, SyntaxError, TypeError, ValueError):
        data = None
    return data


def _space(value: Any) -> dict[str, Any] | None:
    if value is None:
        return None
    try:
        value = _from_text(value.strip()) if isinstance(value, str) else value
        if isinstance(value, spaces.Space):
            return space_to_json(value)
        if isinstance(value, Mapping):
            return space_to_json(space_from_json(value))
    except MemoryError:
        raise ValueError("is too large to hold in memory") from None
    except ValueError as error:
        raise ValueError(f"should be a space: {error}") from None
    raise ValueError("should be a space, such as Discrete(2) or Box(-1, 1, (4,)), or its JSON")


SpaceChoice = Annotated[dict[str, Any] | None, BeforeValidator(_space)]
