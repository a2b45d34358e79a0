"""Writing files so that a crash or a full disk leaves the last good state."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from backstory.errors import RunError

_UNFINISHED = ".backstory-tmp"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into an error that names both."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, whole and on disk, if the block ends normally."""
    unfinished = path.parent / f".{secrets.token_hex(8)}{_UNFINISHED}"
    try:
        with writing(path):
            with unfinished.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, path)
            sync_folder(path.parent)
    finally:
        with suppress(OSError):
            unfinished.unlink()


def remove_unfinished(folder: Path) -> None:
    """Delete what a killed `replacing` left. Nobody else may be writing in `folder`."""
    for path in folder.glob(f".*{_UNFINISHED}"):
        path.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make new names in `folder` survive a power cut, where the file system can."""
    if sys.platform == "win32":
        return
    # Some network and container file systems refuse this; the file itself is already safe.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class LineLog:
    """A file that grows by whole lines, which others can read at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = path.open("ab", buffering=0)

    def append(self, lines: str) -> None:
        """Add `lines`, or none of them."""
        with writing(self._path):
            size = self._file.seek(0, os.SEEK_END)
            data = lines.encode()
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                # A torn line would swallow the next one if the disk is freed and the run goes on.
                self._file.truncate(size)
                raise

    def sync(self) -> None:
        """Wait until every line is on disk."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file."""
        self._file.close()
