"""vLLM's Triton path as a baseline, cut from its package folder at run time. vLLM is not imported."""

import ast
import functools
import json
import logging
import os
import sys
import types
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from ...ops.backends.triton.cards import Profile
from ...ops.backends.triton.kernels.numerics import narrow
from ...ops.backends.triton.kernels.operands import Rows, to_fp8
from ...ops.backends.triton.launch import run
from ...ops.backends.triton.launches import fp8_rows, plain_rows, quantize_launch
from ...ops.formats import Weight
from ...ops.spec import Experts, Routing
from ...ops.testing.bench import Forward

SOURCE = "model_executor/layers/fused_moe/fused_moe.py"
WANTED = (
    *("write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel"),
    *("get_config_file_name", "get_moe_configs", "get_default_config"),
)
COMPUTE_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def cut_from(package: Path, profile: Profile, device_name: str = "") -> Any:
    """A module of vLLM's kernel, launcher and config lookup, as they behave on this card."""
    path = package / SOURCE
    if not path.is_file():
        raise ValueError(f"{path} does not exist; pass the folder of an unpacked vllm 0.35 package")
    tree = ast.parse(path.read_bytes())
    tree.body = [node for node in tree.body if getattr(node, "name", None) in WANTED]
    tree.body[:0] = ast.parse("from __future__ import annotations").body
    nvidia, hopper = profile.family == "nvidia", profile.arch == "sm_90"
    quiet = logging.getLogger(__name__).debug
    module = sys.modules["vllm_baseline"] = types.ModuleType("vllm_baseline")
    vars(module).update(
        {each.__name__: each for each in (functools, json, os, torch, triton)},
        __file__=str(path),
        tl=tl,
        logger=types.SimpleNamespace(info_once=lambda *_, **__: None, warning_once=quiet),
        envs=types.SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None),
        current_platform=types.SimpleNamespace(
            is_rocm=lambda: not nvidia,
            is_cuda=lambda: nvidia,
            is_device_capability_family=lambda family: hopper and family == 90,
        ),
        get_device_name_as_file_name=lambda: device_name.replace(" ", "_"),
        enable_swap_ab=lambda rows, columns: hopper and rows < 64 <= columns,
        resolve_moe_use_td=lambda: False,
        warn_if_moe_use_td_ineffective=lambda *_, **__: None,
        set_triton_allocator=lambda device: triton.set_allocator(
            lambda size, *_: torch.empty(size, dtype=torch.int8, device=device)
        ),
    )
    exec(compile(tree, str(path), "exec"), vars(module))
    return module


def config_for(vllm: Any, experts: Experts, top_k: int, tokens: int) -> dict[str, int]:
    count, hidden, width = experts.matrices[1].shape
    kind = "fp8_w8a8" if experts.matrices[0].format.is_fp8 else None
    kind = "float32" if experts.matrices[0].data.dtype == torch.float32 else kind
    block = list(getattr(experts.matrices[0], "block", None) or ())
    if tuned := vllm.get_moe_configs(count, width, kind, *block):
        return tuned[min(tuned, key=lambda size: abs(size - tokens))]
    return vllm.get_default_config(tokens, count, width, hidden, top_k, kind, block or None)


def gemm(
    vllm: Any,
    source: Rows,
    weight: Weight,
    out: torch.Tensor,
    shares: torch.Tensor | None,
    blocks: tuple[torch.Tensor | None, torch.Tensor, torch.Tensor],
    config: dict[str, int],
) -> None:
    """The first GEMM, or with `shares` the second."""
    scale, block = getattr(weight, "scale", None), getattr(weight, "block", None)
    vllm.invoke_fused_moe_triton_kernel(
        *(source.data, weight.data, out, source.scale, scale, shares, *blocks),
        mul_routed_weight=shares is not None,
        top_k=out.shape[1] if shares is None else 1,
        config=config,
        compute_type=COMPUTE_TYPES[out.dtype],
        use_fp8_w8a8=scale is not None,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=scale is not None and block is None,
        block_shape=block and list(block),
    )


def input_rows(x: torch.Tensor, consumer: Weight) -> Rows:
    """Room for a GEMM's input in FP8, or `x` itself."""
    if not consumer.format.is_fp8:
        return plain_rows(x)
    return fp8_rows(x.shape[0], x.shape[1], consumer, consumer.format.scale_block)


@triton.jit
def silu_and_mul(projected: tl.tensor, target: Rows, BLOCK: tl.constexpr) -> None:
    """In place of vLLM's C++ kernel, in one launch as that is."""
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    at, mask = projected + row[:, None] * 2 * target.COLUMNS + column, column < target.COLUMNS
    gate = tl.load(at, mask, 0.0).to(tl.float32)
    values = gate * tl.sigmoid(gate) * tl.load(at + target.COLUMNS, mask, 0.0).to(tl.float32)
    if target.scale is not None:
        stored = to_fp8(values, target, row, tl.program_id(1), row >= 0)
    else:
        stored = narrow(values, target.data.dtype.element_ty)
    tl.store(target.data + row[:, None] * target.COLUMNS + column, stored, mask)


def baseline(vllm: Any, experts: Experts, routing: Routing, bias: torch.Tensor | None) -> Forward:
    """A contender. vLLM's `_moe_C` library must be loaded: it routes, aligns and sums."""
    format = experts.matrices[0].format
    if (
        format.family not in ("dense", "fp8")
        or format.shuffled
        or experts.expert_map is not None
        or not experts.gated
    ):
        raise NotImplementedError("from source, vLLM runs only gated dense or FP8 experts on one rank")
    if (routing.scoring, routing.num_groups > 1) not in (("softmax", False), ("sigmoid", True)):
        raise NotImplementedError("from source, vLLM routes only by softmax or grouped sigmoid")
    (count, hidden, width), top_k = experts.matrices[1].shape, routing.top_k

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        shares, ids = route(logits, routing, bias)
        config = config_for(vllm, experts, top_k, len(x))
        blocks = _align(ids, count, config["BLOCK_SIZE_M"])
        source, middle = (
            input_rows(x, experts.matrices[0]),
            input_rows(x.new_empty(ids.numel(), width), experts.matrices[1]),
        )
        if source.scale is not None:
            run([quantize_launch(x, source)], x.device)
        projected, partial = x.new_empty(*ids.shape, 2 * width), x.new_empty(*ids.shape, hidden)
        gemm(vllm, source, experts.matrices[0], projected, None, blocks, config)
        block = middle.SCALE_COLUMNS.value or triton.next_power_of_2(width)
        block = min(block, 1024) if middle.scale is None else block
        silu_and_mul[ids.numel(), triton.cdiv(width, block)](projected, middle, block)
        gemm(vllm, middle, experts.matrices[1], partial, shares, blocks, config)
        out = torch.empty_like(x)
        torch.ops._moe_C.moe_sum(partial, out)
        return out

    return forward


def route(
    logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    r = routing
    if r.num_groups > 1:
        return torch.ops._moe_C.grouped_topk(
            logits, r.num_groups, r.top_groups, r.top_k, r.renormalize, r.scale, bias, 1
        )
    shares = logits.new_empty(len(logits), r.top_k, dtype=torch.float32)
    ids = torch.empty_like(shares, dtype=torch.int32)
    torch.ops._moe_C.topk_softmax(shares, ids, torch.empty_like(ids), logits, r.renormalize, bias, None)
    return shares, ids


def sorts(slots: int, experts: int) -> bool:
    """Otherwise vLLM gives each slot a block."""
    return 4 * slots > experts


def _align(
    ids: torch.Tensor, experts: int, rows: int
) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
    slots = ids.numel()
    if not sorts(slots, experts):
        return None, ids.view(-1), ids.new_full((1,), slots * rows)
    return sorted_blocks(ids, experts, rows)


def sorted_blocks(
    ids: torch.Tensor, experts: int, rows: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    slots = ids.numel()
    order = ids.new_empty(slots + min(slots, experts) * (rows - 1))
    owners, padded = ids.new_empty(triton.cdiv(len(order), rows)), ids.new_empty(1)
    torch.ops._moe_C.moe_align_block_size(ids, experts, rows, order, owners, padded, None)
    return order, owners, padded
