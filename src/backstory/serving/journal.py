"""Steps that no checkpoint holds yet, on disk in the order in which the learner takes them."""

import os
import struct
import threading
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from backstory.client import wire
from backstory.data.types import Tree
from backstory.errors import BackstoryWarning
from backstory.training.files import sync_folder, writing

_HEADER = struct.Struct("<QI")  # a record's length and CRC-32
_SEGMENT_BYTES = 16 * 2**20


class Journal:
    """Records with rising serial numbers, in files that are named after their first one.

    A file is never reopened for writing, so whatever a kill has torn stays at its end.
    """

    def __init__(self, folder: Path, run_id: str) -> None:
        self._folder, self._run_id = folder.absolute(), run_id
        with writing(folder):
            folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        self._last_serials: dict[Path, int] = {}
        self._found = sorted(self._folder.glob(f"{run_id}-*.log"))
        self._current = self._folder

    def replay(self, after: int) -> Iterator[Tree]:
        """The records past a serial that earlier processes have left."""
        for path in self._found:
            last = 0
            if self._last_serials.get(path, after + 1) > after and path.exists():
                for record in _read(path):
                    last = record["serial"]
                    if last > after:
                        yield record
                with self._lock:
                    self._last_serials.setdefault(path, last)

    def append(self, record: Tree) -> None:
        """Once this returns, the record outlives the process. `sync` makes it outlive the power."""
        payload = wire.compress(wire.encode(record, wire.MSGPACK))
        with self._lock, writing(self._folder):
            if self._file is not None and self._file.tell() > _SEGMENT_BYTES:
                os.fsync(self._file.fileno())
                self._close_file()
            if self._file is None:
                # A file of this name can only hold a record that was torn, and so never counted.
                self._current = self._folder / f"{self._run_id}-{record['serial']:012d}.log"
                self._file = self._current.open("wb")
                sync_folder(self._folder)
            self._file.write(_HEADER.pack(len(payload), zlib.crc32(payload)) + payload)
            self._file.flush()
            self._last_serials[self._current] = record["serial"]

    def sync(self) -> None:
        """Wait for the disk, without holding up `append`."""
        with writing(self._folder):
            with self._lock:
                descriptor = None if self._file is None else os.dup(self._file.fileno())
            if descriptor is not None:
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def trim(self, serial: int) -> None:
        """Delete the files whose records a checkpoint now holds, up to this serial."""
        with self._lock:
            covered = [path for path, last in self._last_serials.items() if last <= serial]
            for path in covered:
                del self._last_serials[path]
                if path == self._current:
                    self._close_file()
        with writing(self._folder):
            for path in covered:
                path.unlink(missing_ok=True)

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def close(self) -> None:
        """Close the open file."""
        with self._lock, writing(self._folder):
            self._close_file()


def _read(path: Path) -> Iterator[Tree]:
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if not 0 < length <= size - file.tell():
                return  # Torn by a kill, and so never acknowledged.
            payload = file.read(length)
            if zlib.crc32(payload) == checksum:
                yield wire.decode(wire.decompress(payload), wire.MSGPACK)
            else:
                message = f"a record of the journal {path} is damaged, and its steps are lost"
                warnings.warn(message, BackstoryWarning, stacklevel=2)
