"""Compile upstream's GEMM and ours at one tile. The compiling runs in a pool of child processes."""

import contextlib
import functools
import importlib.util
import json
import linecache
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton.language as tl
from triton.runtime.jit import JITFunction

from ...integrations.vllm.upstream.tuned import file_keys, tile_from
from ...ops.backends.base import Tile, Tiles
from ...ops.backends.triton.cards import CARDS
from ...ops.backends.triton.problem import can_multiply_in_fp8
from ...ops.backends.triton.tiles import default_tiles
from ...ops.checks import DTYPES
from ...ops.measure.samples import Sampler
from .assembly import IsWeightLoad, KernelStatistics, LoopStep, statistics
from .findings import Case, gemm_statistics
from .offline import compile_for, meta_launches
from .traffic import read_ratios

VllmTile = dict[str, int]  # as in vLLM's tuned files
COMPUTE_TYPES = {"bf16": tl.bfloat16, "fp16": tl.float16, "fp32": tl.float32}


class SideBySide(NamedTuple):
    """This holds the statistics of one GEMM, as upstream compiles it and as we do."""

    kernel: str
    tile: Tile
    theirs: KernelStatistics
    our_tile: Tile  # the same, but beside the GGUF plugin, whose tiles ours cannot take
    ours: KernelStatistics


def tuned_configs(arch: str, format: str) -> Counter[str]:
    """Count how often vLLM's tuned files for this architecture's cards give each config, as JSON."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(name="vllm")
    folder = Path(spec.origin).parent / "model_executor/layers/fused_moe/configs"
    card_names = [name.removesuffix("X") for name, card in CARDS.items() if card.arch == arch]
    found = Counter[str]()
    for path in sorted(folder.glob("*.json")):
        is_for_this_arch = any(name in path.name for name in card_names)
        if _format_of_file(path.name) != format or not is_for_this_arch:
            continue
        for config in json.loads(path.read_bytes()).values():
            if not isinstance(config, dict):
                continue
            config = config | dict(GROUP_SIZE_M=1, SPLIT_K=1)  # neither changes the loop
            if "block" in format:  # vLLM's launcher steps no deeper than a block of scales
                config["BLOCK_SIZE_K"] = min(config["BLOCK_SIZE_K"], 128)
            found[json.dumps(config, sort_keys=True)] += 1
    return found


def _format_of_file(name: str) -> str | None:
    """Return our name for the format of one of vLLM's tuned files, or None if it is not compared."""
    dtype = re.search(r"dtype=(\w+)", name)
    if dtype is None:
        return "bf16"
    if dtype[1] != "fp8_w8a8":
        return None
    return "fp8_block128" if "block_shape" in name else "fp8"


def compile_side_by_side(case: Case, config: VllmTile | None = None) -> list[SideBySide]:
    """Compile a case's GEMMs with upstream's kernel and with ours, and pair their statistics.

    With no config, vLLM gets its default, as on a card or shape that it has no tuned file for.
    """
    # vLLM then keeps Triton enabled although no driver is active, and no platform turns the interpreter on.
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_PLUGINS="", VLLM_LOGGING_LEVEL="ERROR")
    profile = case.profile
    shape = case.shape
    tokens = case.tokens
    compile_for(profile)

    def ours(tiles: Tiles) -> list[tuple[str, KernelStatistics]]:
        launches = meta_launches(shape, tokens, tiles, profile)
        return [(each.name, gemm_statistics(each, tokens)) for each in launches if each.gemm]

    if shape.up.format.family == "ggml":
        tiles = default_tiles(shape, tokens, profile)
        name, found = ours(tiles)[0]
        their_tile, their_statistics = _gguf_plugin_statistics(case)
        return [SideBySide(name, their_tile, their_statistics, tiles.up, found)]
    with _vllm_on(case) as vllm:
        dtype, block = file_keys(shape)
        sizes = tokens, shape.experts, shape.width, shape.hidden, shape.top_k
        config = config or vllm.get_default_config(*sizes, dtype, block or None)
        tile: Any = tile_from(config)
        kpack = tile.kpack if profile.takes_kpack else 1
        tile = replace(tile, BLOCK_K=min([tile.BLOCK_K, *block]), kpack=kpack)
        theirs = [_vllm_statistics(vllm, case, config, tile, first) for first in (True, False)]
    our_gemms = ours(Tiles(tile, tile, can_multiply_in_fp8(shape, profile)))
    compared = []
    for their_statistics, (name, found) in zip(theirs, our_gemms, strict=True):
        compared.append(SideBySide(name, tile, _for_one_step(their_statistics, found), tile, found))
    return compared


def _for_one_step(theirs: Any, ours: KernelStatistics) -> KernelStatistics:
    """Scale the figures of vLLM's loop down to one step.

    The compiler may put several of vLLM's steps in one turn of its loop, which would flatter us.
    """
    if theirs.matrix_instruction != ours.matrix_instruction or not ours.loop_matrix_instructions:
        return theirs
    steps = max(1, theirs.loop_matrix_instructions // ours.loop_matrix_instructions)
    return replace(
        theirs,
        loop_vector_instructions=round(theirs.loop_vector_instructions / steps),
        loop_loads=round(theirs.loop_loads / steps),
        loop_matrix_instructions=theirs.loop_matrix_instructions // steps,
        issue_share=round(theirs.issue_share / steps, 3),
    )


@contextlib.contextmanager
def _vllm_on(case: Case) -> Iterator[ModuleType]:
    """Yield vLLM's `fused_moe` module, which takes the case's card for the one that is present."""
    module = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    platform = mock.Mock(**{"is_rocm.return_value": case.profile.is_amd, "is_cuda.return_value": False})
    with mock.patch.object(module, "current_platform", platform):
        yield module


@contextlib.contextmanager
def _compiling_only() -> Iterator[list[Any]]:
    """Make Triton compile a kernel in place of launching it.

    The list that this yields is filled with the compiled kernel, its grid and its keywords.
    """
    found: list[Any] = []

    def build(kernel: Any, grid: Any, *args: Any, **options: Any) -> None:
        sizes = grid(options) if callable(grid) else grid
        found.extend((kernel.warmup(*args, grid=sizes, **options), sizes, options))

    with mock.patch.object(
        JITFunction, "__getitem__", lambda kernel, grid: functools.partial(build, kernel, grid)
    ):
        yield found


def _figures(
    case: Case, first: bool, kernel: Any, grid: Any, tile: Tile, is_weight_load: IsWeightLoad
) -> KernelStatistics:
    """Read the statistics of upstream's kernel for the first GEMM, or else the second."""
    gemm = case.shape.up if first else case.shape.down
    step_bytes = tile.BLOCK_N * tile.BLOCK_K * gemm.format.value_bytes
    found = statistics(kernel, LoopStep(step_bytes, gemm.depth // tile.BLOCK_K), is_weight_load)
    even, skewed = read_ratios(case.shape, case.tokens, tile.BLOCK_M)
    return replace(found, programs=math.prod(grid), read_ratio_even=even, read_ratio_skewed=skewed)


def _blocks(case: Case, rows: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Make meta tensors of the sizes that vLLM's `moe_align_block_size` returns."""
    slots = case.tokens * case.shape.top_k
    most_padding = min(slots, case.shape.experts) * (rows - 1)
    sorted_token_ids = torch.empty(slots + most_padding, dtype=torch.int32, device="meta")
    expert_ids = sorted_token_ids.new_empty(math.ceil(len(sorted_token_ids) / rows))
    padded_count = sorted_token_ids.new_empty(1)
    return sorted_token_ids, expert_ids, padded_count


def _vllm_statistics(
    vllm: ModuleType, case: Case, config: VllmTile, tile: Tile, first: bool
) -> KernelStatistics:
    """Compile vLLM's kernel for the first GEMM, or else the second, and read its statistics."""
    shape = case.shape
    draw = Sampler("meta")
    weight = draw.experts(shape).matrices[0 if first else 1]
    _, outputs, depth = weight.shape
    scales = weight.fp8_scales
    x = draw.normal(case.tokens * (1 if first else shape.top_k), depth, dtype=DTYPES[shape.dtype])
    order, owners, padded = _blocks(case, tile.BLOCK_M)
    with _compiling_only() as found:
        vllm.invoke_fused_moe_triton_kernel(
            A=x.to(weight.data.dtype),
            B=weight.data,
            C=x.new_empty(case.tokens, shape.top_k, outputs),
            A_scale=scales and draw.normal(len(x), scales.grid.shape[2]),
            B_scale=scales and scales.grid,
            topk_weights=None if first else draw.normal(case.tokens, shape.top_k),
            sorted_token_ids=order,
            expert_ids=owners,
            num_tokens_post_padded=padded,
            mul_routed_weight=not first,
            top_k=shape.top_k if first else 1,
            config=config,
            compute_type=COMPUTE_TYPES[shape.dtype],
            use_fp8_w8a8=scales is not None,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=scales is not None and scales.block is None,
            block_shape=list(scales.block) if scales and scales.block else None,
        )

    def is_weight_load(path: Path, line: int) -> bool:
        lines = (linecache.getline(str(path), each).lstrip() for each in (line, line - 1))
        return path.name == "fused_moe.py" and any(text.startswith("b = ") for text in lines)

    kernel, grid, *_ = found
    return _figures(case, first, kernel, grid, tile, is_weight_load)


def _gguf_plugin_statistics(case: Case) -> tuple[Tile, KernelStatistics]:
    """Compile vllm-gguf-plugin's kernel for the first GEMM, and return its tile and statistics."""
    from gguf import GGMLQuantizationType
    from vllm_gguf_plugin import ops

    shape = case.shape
    kind = int(GGMLQuantizationType[shape.up_format])
    table = Sampler("meta").experts(shape).matrices[0].data
    rows = ops.get_triton_moe_block_m(kind)
    x = table.new_empty((case.tokens, shape.hidden), dtype=DTYPES[shape.dtype])
    with _compiling_only() as found, mock.patch.object(torch.Tensor, "is_cuda", True):
        ops.ggml_moe_a8_triton(
            x, table, *_blocks(case, rows), kind, shape.up.outputs, shape.top_k, case.tokens
        )
    kernel, grid, options = found

    # Some of its kernels have a loop over a block's parts inside the loop over blocks, which may be unrolled.
    graph = kernel.asm["ttir"]
    depth = sum(map(int, re.findall(r"tt\.dot .*: tensor<\d+x(\d+)x", graph)))
    if graph.count("scf.for") > 1 and "Depth=2" not in kernel.asm.get("amdgcn", ""):
        depth = shape.up.format.block_values
    tile = Tile(
        "grouped", rows, options["BLOCK_N"], depth, kernel.metadata.num_warps, kernel.metadata.num_stages
    )

    def is_weight_load(path: Path, line: int) -> bool:
        shared = path.parts[-2:] == ("fused_moe", "utils.py")
        return not shared and "expert_ids" not in linecache.getline(str(path), line)

    return tile, _figures(case, True, kernel, grid, tile, is_weight_load)
