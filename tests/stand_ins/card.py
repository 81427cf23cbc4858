"""A card's own tiles and FP8 rounding, in Triton's interpreter."""

from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.launches import BoundExperts
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles
from vllm_moe_plugin.ops.spec import Shape

ENCODINGS = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e4b8: torch.float8_e4m3fnuz}


def rounding_as_hardware():
    """The interpreter misrounds about 3% of the values that it narrows to FP8."""
    interpreted = InterpreterBuilder.create_fp_to_fp

    def convert(builder, source, target, mode):
        if target.scalar not in ENCODINGS:
            return interpreted(builder, source, target, mode)
        rounded = torch.from_numpy(np.array(source.data, np.float32)).to(ENCODINGS[target.scalar])
        return TensorHandle(rounded.view(torch.uint8).numpy(), target.scalar)

    return mock.patch.object(InterpreterBuilder, "create_fp_to_fp", convert)


def run_as_on(arch, x, experts, weights, ids, tiles=None):
    profile, shape = PROFILES[arch], Shape.of(experts, ids.shape[1], x.dtype)
    tiles = tiles or default_tiles(shape, len(x), profile)
    with rounding_as_hardware():
        return BoundExperts(experts, shape, profile, tiles)(x, weights, ids)
