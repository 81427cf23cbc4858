"""One file's header, read within limits and checked as ggml checks it.

The `gguf` library's reader has no limits, and takes half a minute over a real vocabulary.
"""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from ....settings import printable
from .places import Bytes, ByteSource

MAGIC = b"GGUF"
DOWNLOAD_AGAIN = "download it again"
# Real files have at most a few thousand tensors, a hundred keys, and 520,000 merges.
MOST_TENSORS = 1 << 16
MOST_KEYS = 1 << 12
MOST_ITEMS = 1 << 21
MOST_DIMENSIONS = 4
MOST_NAME_BYTES = 1 << 10
MOST_TEXT_BYTES = 1 << 26
MOST_HEADER_BYTES = 1 << 28
# By GGUFValueType. Strings and arrays are 8 and 9.
NUMBERS = {kind: np.dtype(f"<{code}") for kind, code in enumerate("BbHhIif?--Qqd") if code != "-"}
UINT32 = struct.Struct("<I")
UINT64 = struct.Struct("<Q")

Item = TypeVar("Item")


class BadFile(ValueError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(printable(f"{path} {what}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


class Tensor(NamedTuple):
    """One tensor's entry in a header: its type, its shape, and where its bytes start."""

    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # as torch orders it
    source: ByteSource
    start: int

    @property
    def byte_shape(self) -> tuple[int, ...]:
        """The shape with its last dimension in bytes."""
        block_values, block_bytes = GGML_QUANT_SIZES[self.kind]
        return (*self.shape[:-1], self.shape[-1] // block_values * block_bytes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.byte_shape)

    @property
    def data(self) -> np.ndarray:
        """The bytes, in `byte_shape`. On the disk they are mapped, and not read."""
        stored = self.source.read(self.start, self.start + self.nbytes)
        return np.frombuffer(stored, np.uint8).reshape(self.byte_shape)


class Strings(NamedTuple):
    """An array that is decoded only for whoever needs a vocabulary."""

    stored: bytes
    length: int

    def decoded(self) -> list[str]:
        """Return the strings, with any bytes that are not UTF-8 replaced."""
        found = []
        end = 0
        for _ in range(self.length):
            start = end + UINT64.size
            end = start + UINT64.unpack_from(self.stored, end)[0]
            found.append(self.stored[start:end].decode(errors="replace"))
        return found


class TensorEntry(NamedTuple):
    """A tensor as the header lists it, unchecked."""

    shape: tuple[int, ...]
    type_id: int
    offset: int


class Header:
    """The keys and the tensors' entries of one GGUF file, checked against the file's size."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0
        if not source.size:
            raise self._damaged("it is empty")
        if self._take(len(MAGIC)) != MAGIC:
            raise self._damaged("it does not start with GGUF")
        self._check_version(self._number(UINT32))
        tensor_count = self._count("tensors", MOST_TENSORS)
        key_count = self._count("keys", MOST_KEYS)
        self.values = self._named(key_count, self._value)
        self.tensors = self._placed(self._named(tensor_count, self._tensor_entry))

    def _check_version(self, version: int) -> None:
        if version in (2, 3):
            return
        is_swapped = version > 0 and version % (1 << 16) == 0
        what = "is big-endian" if is_swapped else f"has GGUF version {version}"
        raise BadFile(self._source.path, f"{what}; use a little-endian file of version 2 or 3")

    def _damaged(self, cause: str) -> BadFile:
        what = f"has a truncated or damaged GGUF header ({cause}); {DOWNLOAD_AGAIN}"
        return BadFile(self._source.path, what)

    def _head(self, count: int) -> Bytes:
        if count > min(self._source.size, MOST_HEADER_BYTES):
            raise self._damaged(f"it runs past the file's end, or the limit of {MOST_HEADER_BYTES >> 20} MiB")
        return self._source.head(count)

    def _take(self, size: int) -> bytes:
        start = self._position
        self._position += size
        return bytes(self._head(self._position)[start : self._position])

    def _number(self, layout: struct.Struct) -> int:
        return layout.unpack(self._take(layout.size))[0]

    def _count(self, what: str, most: int, layout: struct.Struct = UINT64) -> int:
        count = self._number(layout)
        if count > most:
            raise self._damaged(f"{count:,} {what}, and the limit is {most:,}")
        return count

    def _text(self, most_bytes: int) -> str:
        return self._take(self._count("bytes in a string", most_bytes)).decode(errors="replace")

    def _named(self, count: int, read_item: Callable[[], Item]) -> dict[str, Item]:
        found = {}
        for _ in range(count):
            name = self._text(MOST_NAME_BYTES)
            if name in found:
                raise self._damaged(f"it names {name} twice")
            found[name] = read_item()
        return found

    def _value(self) -> Any:
        kind = self._number(UINT32)
        if kind == GGUFValueType.STRING:
            return self._text(MOST_TEXT_BYTES)
        if kind == GGUFValueType.ARRAY:
            return self._array()
        number = self._numbers(kind, 1)[0]
        return float(str(number)) if number.dtype.kind == "f" else number.item()  # 0.7, not 0.699999988

    def _array(self) -> Strings | list[float]:
        kind = self._number(UINT32)
        count = self._count("items in an array", MOST_ITEMS)
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        return self._numbers(kind, count).tolist()

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in NUMBERS:
            raise self._damaged(f"a value has the unknown type {kind}")
        return np.frombuffer(self._take(count * NUMBERS[kind].itemsize), NUMBERS[kind])

    def _strings(self, count: int) -> Strings:
        """Pass over an array of strings.

        Only the lengths are read. This loop is most of the time that a header takes.
        """
        end = self._position
        head = self._head(end)
        for _ in range(count):
            if end + UINT64.size > len(head):
                head = self._head(end + UINT64.size)
            end += UINT64.size + UINT64.unpack_from(head, end)[0]
        return Strings(self._take(end - self._position), count)

    def _tensor_entry(self) -> TensorEntry:
        dimensions = self._count("dimensions", MOST_DIMENSIONS, UINT32)
        sizes = [self._number(UINT64) for _ in range(dimensions)]
        type_id = self._number(UINT32)
        offset = self._number(UINT64)
        return TensorEntry(tuple(reversed(sizes)) or (1,), type_id, offset)

    def _alignment(self) -> int:
        alignment = self.values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._damaged(f"general.alignment is {alignment}, and no power of two")
        return alignment

    def _placed(self, entries: dict[str, TensorEntry]) -> dict[str, Tensor]:
        """Check the tensors' offsets, and return their entries.

        Each tensor must start where the one before it ends, and the last must end the file.
        """
        alignment = self._alignment()
        data_start = self._position + -self._position % alignment
        next_offset = 0
        tensors = {}
        for name, entry in entries.items():
            tensor = Tensor(self._type_of(name, entry), entry.shape, self._source, data_start + entry.offset)
            if entry.offset != next_offset:
                raise self._damaged(
                    f"{name} starts at {entry.offset:,}, and the tensor before it ends at {next_offset:,}"
                )
            end = tensor.start + tensor.nbytes
            if end > self._source.size:
                what = f"is truncated at {self._source.size:,} bytes, and {name} ends at {end:,}"
                raise BadFile(self._source.path, f"{what}; {DOWNLOAD_AGAIN}")
            tensors[name] = tensor
            next_offset += tensor.nbytes + -tensor.nbytes % alignment
        spare = self._source.size - data_start - next_offset
        if tensors and spare > 0:
            raise self._damaged(f"{spare:,} bytes follow its last tensor, {name}")
        return tensors

    def _type_of(self, name: str, entry: TensorEntry) -> GGMLQuantizationType:
        if entry.type_id not in GGML_QUANT_SIZES:
            what = f"has {name} in the unknown ggml type {entry.type_id}; use another quantisation"
            raise BadFile(self._source.path, what)
        kind = GGMLQuantizationType(entry.type_id)
        block_values, _ = GGML_QUANT_SIZES[kind]
        if entry.shape[-1] % block_values or not all(entry.shape):
            raise self._damaged(f"{name} of shape {entry.shape} is not in whole blocks of {kind.name}")
        return kind
