"""Compile vLLM's first GEMM and ours for the same layer. Runs in a compiling pool."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...ops.backends.base import Tile
from ...ops.backends.triton.defaults import default_tiles
from ...ops.checks import DTYPES
from ...ops.testing.audit import Case
from ...ops.testing.offline import Statistics, compile_for, meta_launches, statistics
from ...ops.testing.samples import Sampler
from . import vllm_source


class SideBySide(NamedTuple):
    vllm_tile: Tile
    vllm: Statistics
    plugin_at_vllm_tile: Statistics
    plugin_tile: Tile
    plugin: Statistics


class _CompileOnly:
    def __init__(self, kernel: Any) -> None:
        self.kernel, self.compiled = kernel, None

    def __getitem__(self, grid: Any) -> Any:
        return functools.partial(self._compile, grid=grid)

    def _compile(self, *args: Any, **kwargs: Any) -> None:
        self.compiled = self.kernel.warmup(*args, **kwargs)


def compile_side_by_side(package: Path, case: Case) -> SideBySide:
    """vLLM gets its default config, as on a card or shape that it has no tuned file for."""
    profile, shape, tokens = case.profile, case.shape, case.tokens
    compile_for(profile)
    vllm = vllm_source.cut_from(package, profile)
    vllm.fused_moe_kernel = _CompileOnly(vllm.fused_moe_kernel)
    experts = Sampler("meta").experts(shape)
    config = vllm_source.config_for(vllm, experts, shape.top_k, tokens)
    x = torch.empty(tokens, shape.hidden, dtype=DTYPES[shape.dtype], device="meta")
    ids = x.new_empty(tokens * shape.top_k + shape.experts * config["BLOCK_SIZE_M"], dtype=torch.int32)
    out = x.new_empty(tokens, shape.top_k, shape.up.outputs)
    vllm_source.gemm(
        vllm,
        vllm_source.input_rows(x, experts.matrices[0]),
        experts.matrices[0],
        out,
        None,
        (ids, ids, ids),
        config,
    )

    theirs = Tile(
        *(config[key] for key in ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages"))
    )
    theirs = theirs._replace(depth=min(theirs.depth, shape.up.format.scale_block or theirs.depth))
    ours = default_tiles(shape, tokens, profile)

    def plugin(tile: Tile) -> Statistics:
        launches = meta_launches(shape, tokens, ours._replace(up=tile), profile)
        return statistics(next(launch for launch in launches if launch.name.endswith("_up")).compile())

    return SideBySide(
        theirs, statistics(vllm.fused_moe_kernel.compiled), plugin(theirs), ours.up, plugin(ours.up)
    )
