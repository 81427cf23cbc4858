"""A whole format in one file: int8 codes, stored inverted, with a scale for each row."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_moe_plugin.ops.formats import FORMATS, Format, Weight
from vllm_moe_plugin.ops.formats.loads import split_columns, stored_piece
from vllm_moe_plugin.ops.formats.matrix import as_matrix


@dataclass(frozen=True, eq=False)
class ToyWeight(Weight):
    data: torch.Tensor
    scale: torch.Tensor

    @classmethod
    def formats(cls):
        return [Format("toy", cls, "toy", value_bytes=1)]

    @classmethod
    def sample(cls, format, size, draw, fp8):
        return cls(draw.bytes(*size).view(torch.int8), draw.normal(*size[:2]) * size[2] ** -0.5 / 74)

    @property
    def format(self):
        return FORMATS["toy"]

    def decode(self, experts, dtype):
        return ((~self.data[experts]).float() * self.scale[experts][..., None]).to(dtype)

    def matrix(self, target):
        return as_matrix(self, target, unpack, scale=self.scale[:, :, None])


@triton.jit
def unpack(matrix, expert, row, piece):
    return ((split_columns((~stored_piece(matrix, expert, row, piece)).to(tl.float32)),),)
