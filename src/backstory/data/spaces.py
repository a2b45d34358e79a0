"""Walks nested Gymnasium spaces, and writes them as JSON."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from backstory.errors import InputError

Space = spaces.Space[Any]
Path = tuple[str | int, ...]
SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def walk(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Each space that is neither Dict nor Tuple, with the keys that lead to it."""
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from walk(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from walk(child, (*path, index))
    else:
        yield path, space


def nest(space: Space, leaf: Callable[[Path], Any], path: Path = ()) -> Any:
    """A value with the structure of `space`, whose leaves come from `leaf`."""
    if isinstance(space, spaces.Dict):
        return {key: nest(child, leaf, (*path, key)) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(child, leaf, (*path, i)) for i, child in enumerate(space.spaces))
    return leaf(path)


def pick(value: Any, path: Path) -> Any:
    """The part of a nested value at `path`."""
    for key in path:
        value = value[key]
    return value


def prune(
    space: Space, change: Callable[[Path, Any], Space | None], path: Path = ()
) -> Space | None:
    """`space` with each leaf replaced by `change`, or left out of its Dict where that is None."""
    if isinstance(space, spaces.Dict):
        kept = [(key, prune(child, change, (*path, key))) for key, child in space.spaces.items()]
        items = [(key, child) for key, child in kept if child is not None]
        return spaces.Dict(items) if items else None
    if isinstance(space, spaces.Tuple):
        children = [prune(child, change, (*path, i)) for i, child in enumerate(space.spaces)]
        # An empty Tuple holds the place of what is left out, so that positions stay true.
        parts = [spaces.Tuple(()) if child is None else child for child in children]
        return spaces.Tuple(parts) if any(child is not None for child in children) else None
    return change(path, space)


def dotted(path: Path) -> str:
    """A path as settings spell it: `a.b.0`."""
    return ".".join(map(str, path))


def categories(space: Any) -> tuple[Any, Any]:
    """The size and first value of each choice of a Discrete, MultiDiscrete or MultiBinary."""
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return np.full(count, 2, np.int64), np.zeros(count, np.int64)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(sizes).astype(np.int64), np.ravel(space.start).astype(np.int64)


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
