from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._checks import check_choice
from . import gguf_decoders as decoders
from .base import Index, Weight, check_table


class GgmlType(NamedTuple):
    block_values: int
    block_bytes: int
    decode: Callable[[torch.Tensor], torch.Tensor]


PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
GGML_TYPES = {
    **{name: GgmlType(1, dtype.itemsize, decoders.plain(dtype)) for name, dtype in PLAIN_TYPES.items()},
    "Q4_0": GgmlType(32, 18, decoders.q4_0),
    "Q4_1": GgmlType(32, 20, decoders.q4_1),
    "Q5_0": GgmlType(32, 22, decoders.q5_0),
    "Q5_1": GgmlType(32, 24, decoders.q5_1),
    "Q8_0": GgmlType(32, 34, decoders.q8_0),
    "Q2_K": GgmlType(256, 84, decoders.q2_k),
    "Q3_K": GgmlType(256, 110, decoders.q3_k),
    "Q4_K": GgmlType(256, 144, decoders.q4_k),
    "Q5_K": GgmlType(256, 176, decoders.q5_k),
    "Q6_K": GgmlType(256, 210, decoders.q6_k),
    "IQ4_NL": GgmlType(32, 18, decoders.iq4_nl),
    "IQ4_XS": GgmlType(256, 136, decoders.iq4_xs),
}


@dataclass(frozen=True, eq=False)
class GgufWeight(Weight):
    """Experts as a GGUF file stores them: uint8 `[E, N, bytes per row]`, in one ggml type."""

    data: torch.Tensor
    ggml_type: str

    def __post_init__(self) -> None:
        check_choice("the ggml type of GgufWeight data", self.ggml_type, GGML_TYPES)
        name = f"GgufWeight data ({self.ggml_type})"
        check_choice(f"the dtype of {name}", self.data.dtype, (torch.uint8,))
        check_table(name, self.data)
        values, size, _ = GGML_TYPES[self.ggml_type]
        if self.data.shape[2] % size:
            raise ValueError(
                f"{name} has rows of {self.data.shape[2]} bytes; expected a multiple of {size}, "
                f"one block for each {values} values"
            )
        # Kernels read a block's fields as words, and a misaligned word faults on some cards.
        word = min(size & -size, 4)
        strides = self.data.stride()
        start = 0 if torch.compiler.is_compiling() else self.data.storage_offset()
        if strides[2] != 1 or strides[0] % word or strides[1] % word or start % word:
            raise ValueError(
                f"{name} has strides {list(strides)} and offset {start}; each row must be contiguous and "
                f"start at a multiple of {word} bytes, so pass data.clone()"
            )

    @property
    def _shape(self) -> tuple[int, ...]:
        values, size, _ = GGML_TYPES[self.ggml_type]
        return (*self.data.shape[:2], self.data.shape[2] // size * values)

    @property
    def _format(self) -> str:
        return self.ggml_type

    @property
    def _layout(self) -> str:
        return self.ggml_type

    @classmethod
    def _rebuild(cls, layout: str, tensors: list[Any]) -> Weight:
        return cls(tensors[0], layout)

    def _decode(self, experts: Index, dtype: torch.dtype) -> torch.Tensor:
        _, size, decode = GGML_TYPES[self.ggml_type]
        rows = self.data[experts]
        return decode(rows.reshape(-1, size)).reshape(*rows.shape[:-1], self._shape[2]).to(dtype)
