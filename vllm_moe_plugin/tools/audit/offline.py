"""Compile launches for a card that is not there. TRITON_INTERPRET must be unset."""

from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ...ops.backends.base import Tiles, new_arrivals
from ...ops.backends.triton.block import BoundBlock
from ...ops.backends.triton.cards import Profile
from ...ops.backends.triton.launch import Launch
from ...ops.backends.triton.launches import BoundExperts
from ...ops.backends.triton.projection import Projection
from ...ops.backends.triton.routing import FusedRouter
from ...ops.block import BlockShape
from ...ops.checks import DTYPES
from ...ops.measure.samples import Sampler
from ...ops.spec import Routing, Shape


class _Driver:
    """This is enough of a driver for the JIT to specialise arguments as it would on the card."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def get_current_target(self) -> GPUTarget:
        if self.profile.arch.startswith("sm_"):
            return GPUTarget("cuda", int(self.profile.arch[3:]), 32)
        return GPUTarget("hip", self.profile.arch, self.profile.wave)

    def get_current_device(self) -> str:
        return self.profile.arch  # keys the JIT's cache

    def get_current_stream(self, device: object = None) -> int:
        return 0


def compile_for(profile: Profile) -> None:
    """Aim this process's Triton at the card, for good."""
    triton.runtime.driver.set_active(_Driver(profile))


def meta_launches(
    shape: Shape,
    tokens: int,
    tiles: Tiles,
    profile: Profile,
    entries: torch.Tensor | None = None,
    routing: Routing | None = None,
    **options: Any,
) -> list[Launch]:
    """List the launches of one call, on full-size tensors that take no memory."""
    sampler = Sampler("meta")
    x = sampler.normal(tokens, shape.hidden, dtype=DTYPES[shape.dtype])
    weights = sampler.normal(tokens, shape.top_k)
    router = None
    if routing is not None:
        logits = sampler.normal(tokens, shape.id_count)
        bias = logits[0] if routing.scoring == "sigmoid" else None
        router = FusedRouter(routing).launch(logits, bias)
    bound = BoundExperts(sampler.experts(shape, **options), shape, profile, tiles, entries)
    return list(bound.launches(x, weights, weights.int(), torch.empty_like(x), router))


def block_launches(
    shape: Shape, routing: Routing, block: BlockShape, tokens: int, tiles: Tiles, profile: Profile
) -> list[Launch]:
    """List the launches of one call of a fused block, on full-size tensors that take no memory."""
    sampler = Sampler("meta")
    x = sampler.normal(tokens, shape.hidden, dtype=DTYPES[shape.dtype])
    logits = sampler.normal(tokens, shape.id_count)
    bias = logits[0] if routing.scoring == "sigmoid" else None
    tensors = sampler.block(block, shape)
    bound = BoundBlock(
        sampler.experts(shape), tensors, routing, new_arrivals(x.device), shape, profile, tiles
    )
    return bound.launches(x, logits, bias)[0]


def dense_launches(shape: Shape, tokens: int, profile: Profile) -> list[Launch]:
    """List the launches for a packed matrix outside any MoE layer.

    The matrix is the first GEMM of `shape`, which has one expert.
    """
    sampler = Sampler("meta")
    dtype = DTYPES[shape.dtype]
    x = sampler.normal(tokens, shape.hidden, dtype=dtype)
    table = sampler.experts(shape).matrices[0]
    rows = x.new_empty((1, 1), dtype=torch.int32).expand(tokens, 1)
    bound = Projection(table, None, dtype, profile).bound_for(x, 1)
    return bound.first_launches(x, rows, x.new_empty((tokens, shape.width)))
