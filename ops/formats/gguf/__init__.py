"""ggml's types, as a GGUF file stores them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...checks import check_choice, check_tensors
from ..base import FORMATS, Draw, ExpertIndex, Format, Size, Weight, check_table
from ..dense import DenseWeight
from ..device import Matrix, Target
from ..fp4 import for_fp4, late_gain
from ..matrix import as_matrix
from . import blocks, codebook_loaders, decoders, loaders
from .blocks import ABSENT, BlockLayout, Fields
from .codebooks import GRIDS, codebook


class GgmlType(NamedTuple):
    """One of ggml's types: its block, its plain decoder, and how the Triton loader hands over its values."""

    block: BlockLayout
    decoder: Callable[[Fields], torch.Tensor]
    weave: int = 1  # see loaders.py
    run: int = 32
    paired: bool = False
    pair_gap: int = 0  # see ../device.py

    @property
    def block_values(self) -> int:
        return self.block.values

    @property
    def block_bytes(self) -> int:
        return self.block.size

    def decode(self, stored: torch.Tensor) -> torch.Tensor:
        """Turn uint8 `[blocks, bytes]` into floats, which are in row order once flattened."""
        return self.decoder(self.block.split(stored))

    def reading(self, codebook: int) -> loaders.Reading:
        """Pair the block with the in-kernel decoder that has the plain decoder's name."""
        name = self.decoder.__name__
        decode = getattr(loaders, name, None) or getattr(codebook_loaders, name)
        return loaders.Reading(decode, self.block, self.block_values // 32, codebook, self.weave)


PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
GGML_TYPES = {
    "F32": GgmlType(blocks.F32, decoders.plain(torch.float32)),
    "F16": GgmlType(blocks.F16, decoders.plain(torch.float16)),
    "BF16": GgmlType(blocks.BF16, decoders.plain(torch.bfloat16)),
    "Q4_0": GgmlType(blocks.Q4_0, decoders.q4_0, pair_gap=2),
    "Q4_1": GgmlType(blocks.Q4_1, decoders.q4_1),
    "Q5_0": GgmlType(blocks.Q5_0, decoders.q5_0),
    "Q5_1": GgmlType(blocks.Q5_1, decoders.q5_1),
    "Q8_0": GgmlType(blocks.Q8_0, decoders.q8_0),
    "Q2_K": GgmlType(blocks.Q2_K, decoders.q2_k, weave=2, run=16),
    "Q3_K": GgmlType(blocks.Q3_K, decoders.q3_k, weave=2, run=16),
    "Q4_K": GgmlType(blocks.Q4_K, decoders.q4_k, weave=2, run=16, pair_gap=2),
    "Q5_K": GgmlType(blocks.Q5_K, decoders.q5_k, weave=2, run=16),
    "Q6_K": GgmlType(blocks.Q6_K, decoders.q6_k, weave=4, run=16),
    "IQ4_NL": GgmlType(blocks.IQ4_NL, decoders.iq4_nl),
    "IQ4_XS": GgmlType(blocks.IQ4_XS, decoders.iq4_xs),
    "IQ3_S": GgmlType(blocks.IQ3_S, decoders.iq3_s),
    "IQ3_XXS": GgmlType(blocks.IQ3_XXS, decoders.iq3_xxs),
    "IQ2_S": GgmlType(blocks.IQ2_S, decoders.iq2_s, run=16),
    "IQ2_XS": GgmlType(blocks.IQ2_XS, decoders.iq2_xs, run=16),
    "IQ2_XXS": GgmlType(blocks.IQ2_XXS, decoders.iq2_xxs),
    "IQ1_M": GgmlType(blocks.IQ1_M, decoders.iq1_m, run=8),
    "IQ1_S": GgmlType(blocks.IQ1_S, decoders.iq1_s),
    "MXFP4": GgmlType(blocks.MXFP4, decoders.mxfp4, paired=True, pair_gap=2),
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
        block = GGML_TYPES[self.ggml_type].block
        if self.data.shape[2] % block.size:
            raise ValueError(
                f"{name} has rows of {self.data.shape[2]} bytes; expected a multiple of {block.size}, "
                f"one block for each {block.values} values"
            )
        # Kernels read a block's fields as words, and a misaligned word faults on some cards.
        word = min(block.size & -block.size, 4)
        strides = self.data.stride()
        start = 0 if torch.compiler.is_compiling() else self.data.storage_offset()
        if strides[2] != 1 or strides[0] % word or strides[1] % word or start % word:
            raise ValueError(
                f"{name} has strides {list(strides)} and offset {start}; each row must be contiguous and "
                f"start at a multiple of {word} bytes, so pass data.clone()"
            )

    @classmethod
    def formats(cls) -> list[Format]:
        """List a format for each ggml type."""
        found = []
        for name, kind in GGML_TYPES.items():
            is_plain = name in PLAIN_TYPES
            found.append(
                Format(
                    name,
                    cls,
                    family="ggml",
                    value_bytes=kind.block_bytes / kind.block_values,
                    block_values=kind.block_values,
                    block_bytes=0 if is_plain else kind.block_bytes,
                    piece=16 // kind.block_bytes if is_plain else 32,
                    register_heavy=name == "Q3_K",
                    codebook=name in GRIDS,
                    pair_gap=kind.pair_gap,
                )
            )
        return found

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> GgufWeight:
        """Draw random blocks, scaled so that a product's values are near 1."""
        spread = size[2] ** -0.5
        if format.name in PLAIN_TYPES:
            return cls(draw.table(size, PLAIN_TYPES[format.name], spread).view(torch.uint8), format.name)
        kind = GGML_TYPES[format.name]
        # Any bytes make a valid block, but for its scales.
        stored = draw.bytes(size[0] * size[1] * size[2] // kind.block_values, kind.block_bytes)
        if not stored.is_meta:
            count = 1 if kind.block.minimum == ABSENT else 2
            wobble = [
                draw.normal(len(stored)).sign() * draw.normal(len(stored)).mul(0.3).exp()
                for _ in range(count)
            ]
            _set_scales(stored, kind.block, wobble)
            factor = spread / kind.decode(stored[:256]).std()
            _set_scales(stored, kind.block, [each.half().float() * factor for each in wobble])
        return cls(stored.view(*size[:2], -1), format.name)

    @property
    def format(self) -> Format:
        return FORMATS[self.ggml_type]

    @property
    def shape(self) -> tuple[int, ...]:
        kind = GGML_TYPES[self.ggml_type]
        return (*self.data.shape[:2], self.data.shape[2] // kind.block_bytes * kind.block_values)

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> torch.Tensor:
        kind = GGML_TYPES[self.ggml_type]
        rows = self.data[experts]
        values = kind.decode(rows.reshape(-1, kind.block_bytes))
        return values.reshape(*rows.shape[:-1], self.shape[2]).to(dtype)

    def matrix(self, target: Target) -> Matrix:
        """Describe the table to the Triton kernels."""
        if self.ggml_type in PLAIN_TYPES:
            return DenseWeight(self.data.view(PLAIN_TYPES[self.ggml_type])).matrix(target)
        kind = GGML_TYPES[self.ggml_type]
        is_fp4 = kind.block == blocks.MXFP4
        if is_fp4:
            target = for_fp4(target)
        sides = (codebook(self.ggml_type, self.data.device),) if self.format.codebook else ()
        return as_matrix(
            self,
            target,
            loaders.unpack,
            kind.reading(codebook=len(sides) - 1),
            sides=sides,
            run=kind.run,
            weave=kind.weave,
            paired=kind.paired,
            gain=late_gain(target) if is_fp4 else 1.0,
        )


def _set_scales(stored: torch.Tensor, block: BlockLayout, scales: list[torch.Tensor]) -> None:
    """Write each block's scale, and then its minimum if it has one."""
    if block == blocks.MXFP4:
        stored[:, block.exponent] = scales[0].abs().log2().round() + 128
    elif block == blocks.IQ1_M:
        nibbles = scales[0].half().view(torch.int16)[:, None] >> torch.arange(0, 16, 4, device=stored.device)
        high_bytes = block.split(stored).sub_scales[:, 1::2]
        high_bytes.copy_(high_bytes & 15 | (nibbles & 15) << 4)
    else:
        for start, scale in zip((block.scale, block.minimum), scales, strict=False):
            stored.view(torch.float16)[:, start // 2] = scale
