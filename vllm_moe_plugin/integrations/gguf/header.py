"""One file's header, read within limits and checked as ggml checks it.

The `gguf` library's reader has no limits, and takes half a minute over a real vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from ...settings import printable

AGAIN = "download it again"
# Real files have at most a few thousand tensors, a hundred keys, and 520,000 merges.
MOST_TENSORS, MOST_KEYS, MOST_ITEMS, MOST_TEXT = 1 << 16, 1 << 12, 1 << 21, 1 << 26
MOST_NAME, MOST_DIMENSIONS, MOST_HEADER = 1 << 10, 4, 1 << 28
# By GGUFValueType. Strings and arrays are 8 and 9.
NUMBERS = {kind: np.dtype(f"<{code}") for kind, code in enumerate("BbHhIif?--Qqd") if code != "-"}
PLAIN = {"F32": "<f4", "F16": "<f2"}
LENGTH = struct.Struct("<Q")


class BadFile(ValueError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(printable(f"{path} {what}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


class Tensor(NamedTuple):
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # as torch orders it
    data: np.ndarray  # mapped, not read; a packed type's last dimension is in bytes


class Strings(NamedTuple):
    """An array that is decoded only for whoever needs a vocabulary."""

    source: bytes
    length: int

    def decoded(self) -> list[str]:
        found, at = [], 0
        for _ in range(self.length):
            start = at + LENGTH.size
            at = start + LENGTH.unpack_from(self.source, at)[0]
            found.append(self.source[start:at].decode(errors="replace"))
        return found


class Header:
    def __init__(self, path: Path) -> None:
        self.path, self._at = path, 0
        if not path.is_file():
            raise BadFile(path, "is missing; download every part of the model into one folder")
        if not path.stat().st_size:
            raise self._damaged("it is empty")
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self._take(4) != b"GGUF":
            raise self._damaged("it does not start with GGUF")
        if (version := self._number("<I")) not in (2, 3):
            what = "is big-endian" if version and version % (1 << 16) == 0 else f"has GGUF version {version}"
            raise BadFile(path, f"{what}; use a little-endian file of version 2 or 3")
        tensors, keys = self._count("tensors", MOST_TENSORS), self._count("keys", MOST_KEYS)
        self.values = self._named(keys, lambda: self._value(self._number("<I")))
        self.tensors = self._placed(self._named(tensors, self._tensor_entry))

    def _damaged(self, cause: str) -> BadFile:
        return BadFile(self.path, f"has a truncated or damaged GGUF header ({cause}); {AGAIN}")

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > min(len(self._map), MOST_HEADER):
            raise self._damaged(f"it runs past the file's end, or the limit of {MOST_HEADER >> 20} MiB")
        return self._map[start : self._at]

    def _number(self, layout: str) -> int:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _count(self, what: str, most: int, layout: str = "<Q") -> int:
        if (count := self._number(layout)) > most:
            raise self._damaged(f"{count:,} {what}, and the limit is {most:,}")
        return count

    def _text(self, most: int) -> str:
        return self._take(self._count("bytes in a string", most)).decode(errors="replace")

    def _named(self, count: int, read: Any) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            if (name := self._text(MOST_NAME)) in found:
                raise self._damaged(f"it names {name} twice")
            found[name] = read()
        return found

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._text(MOST_TEXT)
        if kind != GGUFValueType.ARRAY:
            number = self._numbers(kind, 1)[0]
            return float(str(number)) if number.dtype.kind == "f" else number.item()  # 0.7, not 0.699999988
        kind, count = self._number("<I"), self._count("items in an array", MOST_ITEMS)
        return self._strings(count) if kind == GGUFValueType.STRING else self._numbers(kind, count).tolist()

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in NUMBERS:
            raise self._damaged(f"a value has the unknown type {kind}")
        return np.frombuffer(self._take(count * NUMBERS[kind].itemsize), NUMBERS[kind])

    def _strings(self, count: int) -> Strings:
        end, last = self._at, len(self._map) - LENGTH.size
        for _ in range(count):
            end += LENGTH.size + (LENGTH.unpack_from(self._map, end)[0] if end <= last else 0)
        return Strings(self._take(end - self._at), count)

    def _tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        sizes = [self._number("<Q") for _ in range(self._count("dimensions", MOST_DIMENSIONS, "<I"))]
        return tuple(reversed(sizes)) or (1,), self._number("<I"), self._number("<Q")

    def _placed(self, entries: dict[str, Any]) -> dict[str, Tensor]:
        """Each tensor must start where the one before it ends."""
        alignment = self.values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._damaged(f"general.alignment is {alignment}, and no power of two")
        first, expected, found = self._at + -self._at % alignment, 0, {}
        for name, (shape, type_id, offset) in entries.items():
            if type_id not in GGML_QUANT_SIZES:
                raise BadFile(
                    self.path, f"has {name} in the unknown ggml type {type_id}; use another quantisation"
                )
            kind, (values, size) = GGMLQuantizationType(type_id), GGML_QUANT_SIZES[type_id]
            if shape[-1] % values or not all(shape):
                raise self._damaged(f"{name} of shape {shape} is not in whole blocks of {kind.name}")
            if offset != expected:
                raise self._damaged(
                    f"{name} starts at {offset:,}, and the tensor before it ends at {expected:,}"
                )
            length = math.prod(shape) // values * size
            if (end := first + offset + length) > len(self._map):
                raise BadFile(
                    self.path,
                    f"is truncated at {len(self._map):,} bytes, and {name} ends at {end:,}; {AGAIN}",
                )
            data = np.frombuffer(self._map, np.uint8, length, first + offset).reshape(*shape[:-1], -1)
            found[name] = Tensor(kind, shape, data.view(PLAIN.get(kind.name, np.uint8)))
            expected += length + -length % alignment
        if found and (spare := len(self._map) - first - expected) > 0:
            raise self._damaged(f"{spare:,} bytes follow its last tensor, {name}")
        return found
