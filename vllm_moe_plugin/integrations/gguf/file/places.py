"""Where files lie. This module has the two contracts and the local folder; `hub.py` has the repository."""

import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

Bytes = bytes | bytearray | memoryview


class ByteSource(Protocol):
    """The bytes of one file."""

    path: Path
    size: int

    def head(self, count: int) -> Bytes:
        """Return the file from its start, at least `count` bytes of it."""

    def read(self, start: int, stop: int) -> Bytes: ...


class Place(Protocol):
    """A folder or a repository. Its files go by their paths inside it."""

    path: Path  # for a repository, OWNER/REPO

    def listing(self) -> list[str]: ...

    def source(self, name: str) -> ByteSource | None:
        """Return None if there is no such file."""

    def download(self, names: Sequence[str]) -> None:
        """Make these files local, so that `source` reads them from the disk."""


class MappedFile:
    """A file on the disk. Its pages are read when they are touched."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size
        with path.open("rb") as file:
            # An empty file cannot be mapped.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""
        self._bytes = memoryview(mapped)

    def head(self, count: int) -> Bytes:
        return self._bytes

    def read(self, start: int, stop: int) -> Bytes:
        return self._bytes[start:stop]


class Folder:
    """A local folder that holds GGUF files."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()

    def listing(self) -> list[str]:
        """List the GGUF files here and one level down, where repositories keep a model in parts."""
        found = [*self.path.glob("*.gguf"), *self.path.glob("*/*.gguf")]
        return sorted(each.relative_to(self.path).as_posix() for each in found)

    def source(self, name: str) -> ByteSource | None:
        path = self.path / name
        return MappedFile(path) if path.is_file() else None

    def download(self, names: Sequence[str]) -> None:
        pass
