"""Names for the shapes that data takes everywhere."""

from typing import Any

import numpy.typing as npt

Array = npt.NDArray[Any]

Columns = dict[str, Array]
"""Named arrays that share their first axis."""

HostState = tuple[Array, ...]
"""A memory's state in host memory: each array is [S, ...]."""

Tree = dict[str, Any]
"""What a checkpoint can hold: nested dicts and lists of arrays and JSON values."""
