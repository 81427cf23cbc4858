"""ggml's types, as a GGUF file stores them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...checks import check_choice, check_tensors
from ..base import FORMATS, Draw, Format, Index, Size, Weight, check_table
from ..dense import DenseWeight
from ..device import Matrix, Target, as_matrix
from ..fp4 import late_gain
from . import codebook_loaders, decoders, loaders
from .codebooks import GRIDS, codebook


class GgmlType(NamedTuple):
    block_values: int
    block_bytes: int
    decode: Callable[[torch.Tensor], torch.Tensor]
    halves: tuple[int, ...] = (0,)  # where a block keeps its fp16 scales; any other byte may be random
    weave: int = 1  # see loaders.py
    run: int = 32
    paired: bool = False

    def blocks(self, codebook: int) -> loaders.Blocks:
        name = self.decode.__name__
        decode = getattr(loaders, name, None) or getattr(codebook_loaders, name)
        return loaders.Blocks(decode, self.block_values // 32, self.block_bytes, codebook, self.weave)


PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
GGML_TYPES = {
    **{name: GgmlType(1, dtype.itemsize, decoders.plain(dtype)) for name, dtype in PLAIN_TYPES.items()},
    "Q4_0": GgmlType(32, 18, decoders.q4_0),
    "Q4_1": GgmlType(32, 20, decoders.q4_1, (0, 2)),
    "Q5_0": GgmlType(32, 22, decoders.q5_0),
    "Q5_1": GgmlType(32, 24, decoders.q5_1, (0, 2)),
    "Q8_0": GgmlType(32, 34, decoders.q8_0),
    "Q2_K": GgmlType(256, 84, decoders.q2_k, (80, 82), 2, 16),
    "Q3_K": GgmlType(256, 110, decoders.q3_k, (108,), 2, 16),
    "Q4_K": GgmlType(256, 144, decoders.q4_k, (0, 2), 2, 16),
    "Q5_K": GgmlType(256, 176, decoders.q5_k, (0, 2), 2, 16),
    "Q6_K": GgmlType(256, 210, decoders.q6_k, (208,), 4, 16),
    "IQ4_NL": GgmlType(32, 18, decoders.iq4_nl),
    "IQ4_XS": GgmlType(256, 136, decoders.iq4_xs),
    "IQ3_S": GgmlType(256, 110, decoders.iq3_s),
    "IQ3_XXS": GgmlType(256, 98, decoders.iq3_xxs),
    "IQ2_S": GgmlType(256, 82, decoders.iq2_s, run=16),
    "IQ2_XS": GgmlType(256, 74, decoders.iq2_xs, run=16),
    "IQ2_XXS": GgmlType(256, 66, decoders.iq2_xxs),
    "IQ1_M": GgmlType(256, 56, decoders.iq1_m, (), run=8),
    "IQ1_S": GgmlType(256, 50, decoders.iq1_s),
    "MXFP4": GgmlType(32, 17, decoders.mxfp4, (), paired=True),
}


@dataclass(frozen=True, eq=False)
class GgufWeight(Weight):
    """Experts as a GGUF file stores them: uint8 `[E, N, bytes per row]`, in one ggml type."""

    data: torch.Tensor
    ggml_type: str

    def __post_init__(self) -> None:
        check_tensors(data=self.data)
        check_choice("the ggml type of GgufWeight data", self.ggml_type, GGML_TYPES)
        name = f"GgufWeight data ({self.ggml_type})"
        check_choice(f"the dtype of {name}", self.data.dtype, (torch.uint8,))
        check_table(name, self.data)
        values, size = GGML_TYPES[self.ggml_type][:2]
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

    @classmethod
    def formats(cls) -> list[Format]:
        return [
            Format(
                name,
                cls,
                "ggml",
                size / values,
                values,
                size if values > 1 else 0,
                piece=32 if values > 1 else 16 // size,
                codebook=name in GRIDS,
            )
            for name, (values, size, *_) in GGML_TYPES.items()
        ]

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> GgufWeight:
        spread = size[2] ** -0.5
        if format.name in PLAIN_TYPES:
            return cls(draw.table(size, PLAIN_TYPES[format.name], spread).view(torch.uint8), format.name)
        kind = GGML_TYPES[format.name]
        blocks = draw.bytes(size[0] * size[1] * size[2] // kind.block_values, kind.block_bytes)
        if not blocks.is_meta:
            wobble = [
                draw.normal(len(blocks)).sign() * draw.normal(len(blocks)).mul(0.3).exp()
                for _ in range(len(kind.halves) or 1)
            ]
            _set_scales(blocks, format.name, wobble)
            factor = spread / kind.decode(blocks[:256]).std()
            _set_scales(blocks, format.name, [each.half().float() * factor for each in wobble])
        return cls(blocks.view(*size[:2], -1), format.name)

    @property
    def format(self) -> Format:
        return FORMATS[self.ggml_type]

    @property
    def shape(self) -> tuple[int, ...]:
        kind = GGML_TYPES[self.ggml_type]
        return (*self.data.shape[:2], self.data.shape[2] // kind.block_bytes * kind.block_values)

    def decode(self, experts: Index, dtype: torch.dtype) -> torch.Tensor:
        kind, rows = GGML_TYPES[self.ggml_type], self.data[experts]
        values = kind.decode(rows.reshape(-1, kind.block_bytes))
        return values.reshape(*rows.shape[:-1], self.shape[2]).to(dtype)

    def matrix(self, target: Target) -> Matrix:
        if self.ggml_type in PLAIN_TYPES:
            return DenseWeight(self.data.view(PLAIN_TYPES[self.ggml_type])).matrix(target)
        kind = GGML_TYPES[self.ggml_type]
        sides = (codebook(self.ggml_type, self.data.device),) if self.format.codebook else ()
        return as_matrix(
            self,
            target,
            loaders.unpack,
            kind.blocks(codebook=len(sides) - 1),
            sides=sides,
            run=kind.run,
            weave=kind.weave,
            paired=kind.paired,
            gain=late_gain(target) if self.ggml_type == "MXFP4" else 1.0,
        )


def _set_scales(blocks: torch.Tensor, ggml_type: str, scales: list[torch.Tensor]) -> None:
    if ggml_type == "MXFP4":
        blocks[:, 0] = scales[0].abs().log2().round() + 128
    elif ggml_type == "IQ1_M":
        bits = scales[0].half().view(torch.int16)[:, None] >> torch.arange(0, 16, 4, device=blocks.device)
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (bits & 15) << 4
    for at, scale in zip(GGML_TYPES[ggml_type].halves, scales, strict=False):
        blocks.view(torch.float16)[:, at // 2] = scale
