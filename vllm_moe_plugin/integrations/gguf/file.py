"""A GGUF file and its other parts. Tensors are read only on demand."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch

from ...ops.formats.gguf import GGML_TYPES
from .header import AGAIN, BadFile, Header, Tensor

PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


class GgufFile:
    def __init__(self, path: Path) -> None:
        found = PART.search(path.name)
        count = max(1, int(found[2])) if found else 1
        names = [PART.sub(f"-{part + 1:05}-of-{count:05}.gguf", path.name) for part in range(count)]
        self.parts = [path.with_name(name) for name in names]
        self.path, headers = self.parts[0], list(map(Header, self.parts))
        self.values = headers[0].values
        self.tensors = {name: each for header in headers for name, each in header.tensors.items()}
        if (stated := self.values.get("split.count") or 1) != count:
            raise self.fault(
                f"is one of {stated} parts, and its name says {count}; "
                f"name them MODEL-00001-of-{stated:0>5}.gguf and so on"
            )
        if (stated := self.values.get("split.tensors.count", len(self.tensors))) != len(self.tensors):
            raise self.fault(f"and its other parts hold {len(self.tensors)} of {stated} tensors; {AGAIN}")
        self.architecture = str(self.values.get("general.architecture"))

    def fault(self, what: str) -> BadFile:
        return BadFile(self.path, what)

    def option(self, key: str, default: Any = None) -> Any:
        return self.values.get(f"{self.architecture}.{key}", default)

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    @property
    def is_dense(self) -> bool:
        return not (self.option("expert_count") or self.has("_exps.weight"))

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise self.fault(f"has no tensor {name}; convert the model again")
        return self.tensors[name]

    def stored(self, name: str, index: Any = ...) -> torch.Tensor:
        """A copy of the bytes, or of those that `index` takes."""
        return torch.from_numpy(numpy.require(self.tensor(name).data[index], requirements=["C", "W"]))

    def decoded(self, name: str, index: Any = ...) -> torch.Tensor:
        """`index` may take some of its rows."""
        stored = self.tensor(name)
        return torch.tensor(gguf.dequantize(stored.data[index], stored.kind))

    def expert_tensors(self, layer: int) -> tuple[str, str, str]:
        """Gate, up and down. The first two may be one tensor."""
        gate, up, down, both = (
            f"blk.{layer}.ffn_{each}_exps.weight" for each in ("gate", "up", "down", "gate_up")
        )
        return (both, both, down) if both in self.tensors else (gate, up, down)

    def expert_types(self, layer: int) -> list[str]:
        types = [(name, self.tensor(name).kind.name) for name in self.expert_tensors(layer)]
        for name, kind in types:
            if kind not in GGML_TYPES:
                raise self.fault(
                    f"has {name} in {kind}; use a file whose experts are in {', '.join(GGML_TYPES)}"
                )
        return [kind for _, kind in types]


class HeaderOnly(GgufFile):
    """Its tensors have shapes and no values."""

    def stored(self, name: str, index: Any = ...) -> torch.Tensor:
        data = self.tensor(name).data
        return torch.empty(data.shape, dtype=getattr(torch, data.dtype.name), device="meta")[index]

    def decoded(self, name: str, index: Any = ...) -> torch.Tensor:
        return torch.empty(self.tensor(name).shape, device="meta")[index]


def opened(path: str | Path) -> GgufFile:
    return GgufFile(Path(path).expanduser().absolute())
