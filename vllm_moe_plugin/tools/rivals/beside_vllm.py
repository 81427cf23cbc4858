"""Compile upstream's first GEMM and ours for the same layer. Runs in a compiling pool."""

import contextlib
import importlib
import importlib.util
import linecache
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from ...ops.backends.base import Tile, Tiles
from ...ops.backends.triton.defaults import default_tiles, grouped_tiles
from ...ops.checks import DTYPES
from ...ops.testing.assembly import IsWeightLoad, Statistics, statistics
from ...ops.testing.audit import Case, gemm_statistics
from ...ops.testing.offline import compile_for, meta_launches
from ...ops.testing.samples import Sampler
from ...ops.testing.traffic import read_ratios
from . import gguf_source, vllm_source


class SideBySide(NamedTuple):
    vllm_tile: Tile
    vllm: Statistics
    plugin_at_vllm_tile: Statistics | None  # None beside the GGUF plugin, whose tiles ours cannot take
    plugin_tile: Tile
    plugin: Statistics


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(name=name)
    return Path(spec.origin).parent


def compile_side_by_side(package: Path, case: Case) -> SideBySide:
    """vLLM gets its default config, as on a card or shape that it has no tuned file for."""
    profile, shape, tokens = case.profile, case.shape, case.tokens
    compile_for(profile)

    def plugin(tiles: Tiles) -> Statistics:
        launch = next(
            each for each in meta_launches(shape, tokens, tiles, profile) if each.name.endswith("_up")
        )
        return gemm_statistics(launch, tiles, shape, tokens)

    ours = default_tiles(shape, tokens, profile)
    if shape.up.format.family == "ggml":
        return SideBySide(*_gguf_plugins(case), None, ours.up, plugin(ours))
    tile, theirs = _vllms(package, case)
    return SideBySide(
        tile, theirs, plugin(grouped_tiles(shape, tokens, profile)._replace(up=tile)), ours.up, plugin(ours)
    )


@contextlib.contextmanager
def _compiling_only() -> Iterator[list[Any]]:
    """Fills the list with the compiled kernel, its grid and its keywords."""
    found: list[Any] = []

    def subscript(kernel: Any, grid: Any) -> Any:
        def build(*args: Any, **options: Any) -> None:
            sizes = grid(options) if callable(grid) else grid
            found.extend((kernel.warmup(*args, grid=sizes, **options), sizes, options))

        return build

    with mock.patch.object(JITFunction, "__getitem__", subscript):
        yield found


def _figures(
    case: Case, kernel: Any, grid: Any, tile: Tile, rows: int, is_weight_load: IsWeightLoad
) -> Statistics:
    gemm = case.shape.up
    step_bytes = tile.columns * tile.depth * gemm.format.value_bytes
    found = statistics(kernel, step_bytes, gemm.depth // tile.depth, is_weight_load)
    even, skewed = read_ratios(case.shape, case.tokens, rows)
    return replace(found, programs=math.prod(grid), read_ratio_even=even, read_ratio_skewed=skewed)


def _input(case: Case) -> torch.Tensor:
    return torch.empty(case.tokens, case.shape.hidden, dtype=DTYPES[case.shape.dtype], device="meta")


def _blocks(case: Case, rows: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As long as `moe_align_block_size` makes them."""
    slots = case.tokens * case.shape.top_k
    order = torch.empty(slots + min(slots, case.shape.experts) * (rows - 1), dtype=torch.int32, device="meta")
    return order, order.new_empty(math.ceil(len(order) / rows)), order.new_empty(1)


def _vllms(package: Path, case: Case) -> tuple[Tile, Statistics]:
    shape, vllm, x = case.shape, vllm_source.cut_from(package, case.profile), _input(case)
    experts = Sampler("meta").experts(shape)
    up, config = experts.matrices[0], vllm_source.config_for(vllm, experts, shape.top_k, case.tokens)
    tile = Tile(
        *(config[key] for key in ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages"))
    )
    tile = tile._replace(depth=min(tile.depth, up.format.scale_block or tile.depth))
    order, owners, padded = _blocks(case, tile.rows)
    sorts = vllm_source.sorts(case.tokens * shape.top_k, shape.experts)
    with _compiling_only() as found:
        out = x.new_empty(case.tokens, shape.top_k, shape.up.outputs)
        blocks = order if sorts else None, owners, padded
        vllm_source.gemm(vllm, vllm_source.input_rows(x, up), up, out, None, blocks, config)

    def is_weight_load(path: Path, line: int) -> bool:
        return linecache.getline(str(path), line).lstrip().startswith("b = ")

    return tile, _figures(case, found[0], found[1], tile, tile.rows if sorts else 1, is_weight_load)


def _gguf_plugins(case: Case) -> tuple[Tile, Statistics]:
    from gguf import GGMLQuantizationType

    gguf_source.cut_from(package_folder("vllm_gguf_plugin"), native=False)
    ops, shape = importlib.import_module("gguf_baseline.ops"), case.shape
    kind, table = int(GGMLQuantizationType[shape.up_format]), Sampler("meta").experts(shape).matrices[0].data
    rows = ops.get_triton_moe_block_m(kind)
    with _compiling_only() as found, mock.patch.object(torch.Tensor, "is_cuda", True):
        ops.ggml_moe_a8_triton(
            _input(case), table, *_blocks(case, rows), kind, shape.up.outputs, shape.top_k, case.tokens
        )
    kernel, grid, options = found

    # Some of its kernels have a loop over a block's parts inside the loop over blocks, which may be unrolled.
    graph = kernel.asm["ttir"]
    depth = sum(map(int, re.findall(r"tt\.dot .*: tensor<\d+x(\d+)x", graph)))
    if graph.count("scf.for") > 1 and "Depth=2" not in kernel.asm.get("amdgcn", ""):
        depth = shape.up.format.block_values
    tile = Tile(rows, options["BLOCK_N"], depth, kernel.metadata.num_warps, kernel.metadata.num_stages)

    def is_weight_load(path: Path, line: int) -> bool:
        return path.parts[-2:] != ("fused_moe", "utils.py") and "expert_ids" not in linecache.getline(
            str(path), line
        )

    return tile, _figures(case, kernel, grid, tile, rows, is_weight_load)
