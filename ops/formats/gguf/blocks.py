"""Where each of ggml's types keeps the fields of a block. Every decoder takes its offsets from here.

A `BlockLayout` is a named tuple of plain integers, so Triton can take one as a constant and read `BLOCK.codes`.
The C kernels get the same offsets as macros, such as `Q4_K_CODES`.
"""

from typing import NamedTuple

import torch

ABSENT = -1


class BlockLayout(NamedTuple):
    """The layout of a block: its size, and the byte at which each of its fields starts."""

    values: int
    size: int  # in bytes
    scale: int = ABSENT  # an fp16 that multiplies every value
    minimum: int = ABSENT  # an fp16 that shifts every value
    exponent: int = ABSENT  # a byte that gives the scale as a power of two
    sub_scales: int = ABSENT  # a small integer for each 16 or 32 values, and in some types a minimum too
    high_sub_scales: int = ABSENT  # the upper bits of those integers
    codes: int = ABSENT  # the values' integers, or indices into a codebook
    high_bits: int = ABSENT  # the upper bits of the codes
    signs: int = ABSENT

    @property
    def starts(self) -> dict[str, int]:
        """The fields that this type has, with their offsets."""
        return {name: start for name, start in self._asdict().items() if name in FIELDS and start != ABSENT}

    def split(self, blocks: torch.Tensor) -> "Fields":
        """Cut uint8 `[blocks, size]` into a view for each field. An absent field has no columns."""
        views = dict.fromkeys(FIELDS, blocks[:, :0])
        for name, start in self.starts.items():
            later_starts = [other for other in self.starts.values() if other > start]
            views[name] = blocks[:, start : min([*later_starts, self.size])]
        return Fields(**views)


class Fields(NamedTuple):
    """The bytes of each field of some blocks, as uint8 `[blocks, bytes]`."""

    scale: torch.Tensor
    minimum: torch.Tensor
    exponent: torch.Tensor
    sub_scales: torch.Tensor
    high_sub_scales: torch.Tensor
    codes: torch.Tensor
    high_bits: torch.Tensor
    signs: torch.Tensor


FIELDS = Fields._fields


def _laid_out(values: int, **field_bytes: int) -> BlockLayout:
    """Place the fields one after another, in the order given."""
    starts = {}
    size = 0
    for name, count in field_bytes.items():
        starts[name] = size
        size += count
    return BlockLayout(values, size, **starts)


F32 = _laid_out(1, codes=4)
F16 = _laid_out(1, codes=2)
BF16 = _laid_out(1, codes=2)

Q4_0 = _laid_out(32, scale=2, codes=16)
Q4_1 = _laid_out(32, scale=2, minimum=2, codes=16)
Q5_0 = _laid_out(32, scale=2, high_bits=4, codes=16)
Q5_1 = _laid_out(32, scale=2, minimum=2, high_bits=4, codes=16)
Q8_0 = _laid_out(32, scale=2, codes=32)
IQ4_NL = _laid_out(32, scale=2, codes=16)
MXFP4 = _laid_out(32, exponent=1, codes=16)

Q2_K = _laid_out(256, sub_scales=16, codes=64, scale=2, minimum=2)
Q3_K = _laid_out(256, high_bits=32, codes=64, sub_scales=8, high_sub_scales=4, scale=2)
Q4_K = _laid_out(256, scale=2, minimum=2, sub_scales=12, codes=128)
Q5_K = _laid_out(256, scale=2, minimum=2, sub_scales=12, high_bits=32, codes=128)
Q6_K = _laid_out(256, codes=128, high_bits=64, sub_scales=16, scale=2)
IQ4_XS = _laid_out(256, scale=2, high_sub_scales=2, sub_scales=4, codes=128)

IQ3_S = _laid_out(256, scale=2, codes=64, high_bits=8, signs=32, sub_scales=4)
IQ2_S = _laid_out(256, scale=2, codes=32, signs=32, high_bits=8, sub_scales=8)
# Each word of signs has four sevens of them, and a sub-scale in its top nibble.
IQ3_XXS = _laid_out(256, scale=2, codes=64, signs=32)
# Each short of the codes has an index of nine bits, then seven signs.
IQ2_XS = _laid_out(256, scale=2, codes=64, sub_scales=8)
# The codes alternate between a word of four indices and a word like those of IQ3_XXS's signs.
IQ2_XXS = _laid_out(256, scale=2, codes=64)
# Each short of the high bits has three for each of four indices, three of a sub-scale, and a shift's sign.
IQ1_S = _laid_out(256, scale=2, codes=32, high_bits=16)
# Each nibble of the high bits has three for an index, and a shift's sign. The block's fp16 scale is spread
# over the top nibbles of the four shorts of sub-scales.
IQ1_M = _laid_out(256, codes=32, high_bits=16, sub_scales=8)
