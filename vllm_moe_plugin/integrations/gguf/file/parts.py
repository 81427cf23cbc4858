"""A GGUF model, in one file or in several parts. Tensors are read only on demand."""

import copy
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch

from ....ops.formats.gguf import GGML_TYPES
from .choice import beside, part_names
from .header import DOWNLOAD_AGAIN, BadFile, Header, Tensor
from .places import ByteSource, Place

NumpyIndex = Any  # whatever NumPy takes between brackets


class GgufFile:
    """A model in one GGUF file, or in several parts, read as one."""

    def __init__(self, place: Place, name: str) -> None:
        """Read the headers of all parts. `name` is that of any one."""
        self.place = place
        self.part_names = part_names(name)
        self.path = place.path / self.part_names[0]  # for a file on the hub, OWNER/REPO/FILE.gguf
        self.sources = [self._source(each) for each in self.part_names]
        headers = [Header(source) for source in self.sources]
        self.values = headers[0].values
        self.tensors = {name: each for header in headers for name, each in header.tensors.items()}
        self.architecture = str(self.values.get("general.architecture"))
        self._has_values = True
        self._check_parts()

    def _source(self, name: str) -> ByteSource:
        source = self.place.source(name)
        if source is None:
            path = self.place.path / name
            raise BadFile(path, "is missing; download every part of the model into one folder")
        return source

    def _check_parts(self) -> None:
        parts = self.values.get("split.count") or 1
        if parts != len(self.part_names):
            raise self.fault(
                f"is one of {parts} parts, and its name says {len(self.part_names)}; "
                f"name them MODEL-00001-of-{parts:0>5}.gguf and so on"
            )
        tensors = self.values.get("split.tensors.count", len(self.tensors))
        if tensors != len(self.tensors):
            raise self.fault(
                f"and its other parts hold {len(self.tensors)} of {tensors} tensors; {DOWNLOAD_AGAIN}"
            )

    def downloaded(self) -> "GgufFile":
        """Return this model with all its parts on the disk."""
        self.place.download(self.part_names)
        return GgufFile(self.place, self.part_names[0])

    def without_values(self) -> "GgufFile":
        """Return this model with tensors that read as shapes alone, on the meta device."""
        file = copy.copy(self)
        file._has_values = False
        return file

    def neighbours(self, word: str) -> list[Path]:
        """Return the files beside this one with `word` in their names, the best match first."""
        return [self.place.path / name for name in beside(self.place.listing(), self.part_names[0], word)]

    def neighbour(self, path: Path) -> "GgufFile":
        return GgufFile(self.place, path.relative_to(self.place.path).as_posix())

    def fault(self, what: str) -> BadFile:
        return BadFile(self.path, what)

    def option(self, key: str, default: Any = None) -> Any:
        """Return the value of a key under the file's architecture."""
        return self.values.get(f"{self.architecture}.{key}", default)

    def has(self, fragment: str) -> bool:
        """Say whether any tensor's name contains the fragment."""
        return any(fragment in name for name in self.tensors)

    @property
    def chat_template(self) -> str:
        """The template that vLLM would use for a chat with tools."""
        key = "tokenizer.chat_template"
        return str(self.values.get(f"{key}.tool_use") or self.values.get(key, ""))

    @property
    def is_dense(self) -> bool:
        return not (self.option("expert_count") or self.has("_exps.weight"))

    @property
    def is_only_a_draft(self) -> bool:
        return not self.has("blk.0.") and (self.has(".nextn.") or self.has("mtp."))

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise self.fault(f"has no tensor {name}; convert the model again")
        return self.tensors[name]

    def first_tensor(self, name_in_a_layer: str) -> Tensor:
        """Return that tensor of the first layer that has one."""
        names = (name for name in self.tensors if name.endswith(f".{name_in_a_layer}"))
        return self.tensor(next(names, f"blk.0.{name_in_a_layer}"))

    def stored(self, name: str, index: NumpyIndex = ...) -> torch.Tensor:
        """Return a copy of a tensor's bytes, or of those that `index` takes. A row is the last dimension."""
        tensor = self.tensor(name)
        if not self._has_values:
            return torch.empty(tensor.byte_shape, dtype=torch.uint8, device="meta")[index]
        return torch.from_numpy(numpy.require(tensor.data[index], requirements=["C", "W"]))

    def decoded(self, name: str, index: NumpyIndex = ...) -> torch.Tensor:
        """Return a tensor's values, or the whole rows that `index` takes, in float32 or int32."""
        tensor = self.tensor(name)
        if not self._has_values:
            return torch.empty(tensor.shape, device="meta")[index]
        if tensor.kind == gguf.GGMLQuantizationType.I32:
            return self.stored(name, index).view(torch.int32)
        try:
            return torch.tensor(gguf.dequantize(tensor.data[index], tensor.kind))
        except NotImplementedError:
            what = f"has {name} in {tensor.kind.name}, which has no decoder; use another quantisation"
            raise self.fault(what) from None

    def expert_tensors(self, layer: int) -> tuple[str, str, str]:
        """Return the names of a layer's gate, up and down. The first two may be one tensor."""
        down = f"blk.{layer}.ffn_down_exps.weight"
        fused = f"blk.{layer}.ffn_gate_up_exps.weight"
        if fused in self.tensors:
            return fused, fused, down
        return f"blk.{layer}.ffn_gate_exps.weight", f"blk.{layer}.ffn_up_exps.weight", down

    def expert_types(self, layer: int) -> list[str]:
        """Return the ggml types of a layer's gate, up and down, and refuse any that has no kernel."""
        types = []
        for name in self.expert_tensors(layer):
            kind = self.tensor(name).kind.name
            if kind not in GGML_TYPES:
                known = ", ".join(GGML_TYPES)
                raise self.fault(f"has {name} in {kind}; use a file whose experts are in {known}")
            types.append(kind)
        return types
