"""Compiles functions with Numba, and keeps the result between runs."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# fastmath stays off: it assumes that there is no NaN, and a NaN must reach the check for it.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _cache_roots() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR) / "backstory"
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(home):
        yield Path(home) / "backstory"
    with suppress(FileNotFoundError):  # no temporary folder is writable
        yield Path(tempfile.gettempdir()) / f"backstory-{_user()}"


def _user() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


@cache
def cache_folder() -> Path | None:
    """A writable folder for machine code, or None if there is none.

    Numba notices an edit only in a function's own file. The folder is named after all of this
    package's source, so that an edit to a callee is noticed too.
    """
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for root in _cache_roots():
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Whoever can write here can run code as this user.
            if root.stat().st_uid != _user():
                continue
            folder = root / digest.hexdigest()[:16]
            folder.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        return folder
    return None


def kernel(function: Function) -> Function:
    """Compile `function` on its first call. It runs without the GIL."""
    compiled = numba.njit(**_OPTIONS)(function)
    if (folder := cache_folder()) is not None and hasattr(compiled, "enable_caching"):
        # Numba reads this global once, here; other users of Numba keep their own folder.
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            compiled.enable_caching()
        finally:
            numba.config.CACHE_DIR = theirs
    return cast(Function, compiled)


def inner(function: Function) -> Function:
    """Compile a function that only kernels call, to be inlined into them."""
    options = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(**options)(function))
