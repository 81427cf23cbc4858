"""A GGUF file and its other parts, checked from their headers. Tensors are read only on demand."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import gguf
import torch

from ...ops.formats.gguf import GGML_TYPES

PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
AGAIN = "download it again"


class Refusal(ValueError):
    pass


class _Reader(gguf.GGUFReader):
    """The library's own errors name neither the tensor nor the cause."""

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        for field in fields:
            sizes, (type_id,), (offset,) = (part.tolist() for part in field.parts[3:])
            if type_id not in gguf.GGML_QUANT_SIZES:
                raise Refusal(
                    f"has {field.name} in the unknown ggml type {type_id}; use another quantisation"
                )
            values, size = gguf.GGML_QUANT_SIZES[type_id]
            if (end := int(start_offs) + offset + math.prod(sizes) // values * size) > len(self.data):
                raise Refusal(
                    f"is truncated at {len(self.data):,} bytes, and {field.name} ends at {end:,}; {AGAIN}"
                )
        super()._build_tensors(start_offs, fields)


def _read(path: Path) -> gguf.GGUFReader:
    if not path.is_file():
        raise ValueError(f"{path} is missing; download every part of the model into one folder")
    try:
        reader = _Reader(path)
    except Refusal as error:
        raise ValueError(f"{path} {error}") from None
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ValueError(f"{path} has a truncated or damaged GGUF header ({error}); {AGAIN}") from error
    if reader.byte_order != "I":
        raise ValueError(f"{path} is big-endian; use the little-endian file")
    return reader


class GgufFile:
    def __init__(self, path: Path) -> None:
        found = PART.search(path.name)
        count = int(found[2]) if found else 1
        names = [PART.sub(f"-{part + 1:05}-of-{count:05}.gguf", path.name) for part in range(count)]
        self.parts = [path.with_name(name) for name in names]
        self.path, readers = self.parts[0], list(map(_read, self.parts))
        # A vocabulary takes the library a hundred times its size.
        self._values = {
            key: field.contents() for key, field in readers[0].fields.items() if len(field.data) < 1024
        }
        self.has_vocabulary = "tokenizer.ggml.tokens" in readers[0].fields
        self.tensors = {each.name: each for reader in readers for each in reader.tensors}
        if (stated := self.get("split.count") or 1) != count:
            raise ValueError(
                f"{path} is one of {stated} parts, and its name says {count}; "
                f"name them MODEL-00001-of-{stated:05}.gguf and so on"
            )
        if (stated := self.get("split.tensors.count", len(self.tensors))) != len(self.tensors):
            raise ValueError(f"the parts of {path} hold {len(self.tensors)} of {stated} tensors; {AGAIN}")
        self.architecture = self.get("general.architecture")

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def option(self, key: str, default: Any = None) -> Any:
        return self.get(f"{self.architecture}.{key}", default)

    def needed(self, key: str) -> Any:
        if (value := self.option(key)) is None:
            raise ValueError(f"{self.path} has no {self.architecture}.{key}; convert the model again")
        return value

    def tensor(self, name: str) -> gguf.ReaderTensor:
        if name not in self.tensors:
            raise ValueError(f"{self.path} has no tensor {name}; convert the model again")
        return self.tensors[name]

    def type_of(self, name: str) -> str:
        return self.tensor(name).tensor_type.name

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(reversed(self.tensor(name).shape.tolist()))

    def decoded(self, name: str) -> torch.Tensor:
        stored = self.tensor(name)
        return torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)).reshape(self.shape_of(name))

    def expert_tensors(self, layer: int) -> tuple[str, str, str]:
        """Gate, up and down. The first two may be one tensor."""
        gate, up, down, both = (
            f"blk.{layer}.ffn_{each}_exps.weight" for each in ("gate", "up", "down", "gate_up")
        )
        return (both, both, down) if both in self.tensors else (gate, up, down)

    def expert_types(self, layer: int) -> list[str]:
        names = self.expert_tensors(layer)
        for name in names:
            if self.type_of(name) not in GGML_TYPES:
                raise ValueError(
                    f"{self.path} has {name} in {self.type_of(name)}; use a file whose experts are in "
                    f"{', '.join(GGML_TYPES)}"
                )
        return list(map(self.type_of, names))


def opened(path: str | Path) -> GgufFile:
    """A header with a vocabulary takes seconds to read, and loading asks several times."""
    path = Path(path).expanduser().absolute()
    return _opened(
        path,
        tuple(
            (each.stat().st_size, each.stat().st_mtime_ns)
            for each in path.parent.glob("*.gguf")
            if each.exists()
        ),
    )


@functools.lru_cache(1)
def _opened(path: Path, sizes_and_times: object) -> GgufFile:
    return GgufFile(path)
