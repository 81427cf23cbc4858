"""DeepSeek-V3's experts after dispatch, beside vLLM's Triton experts. Counts, on meta tensors.

python -m tests.benchmarks.scale_out
"""

import math
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import tests.conftest  # noqa: F401  # isort: skip

import pytest
import torch
from rich import print
from rich.table import Table
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

from tests.ops.test_launches import Work, full_size
from tests.real_vllm import Block, config_for, step
from vllm_moe_plugin.ops import route, run_experts
from vllm_moe_plugin.ops.backends.triton import cards, launch, launches, scheduling
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles
from vllm_moe_plugin.ops.measure.samples import MODELS

PROFILE, (WHOLE, ROUTING) = cards.PROFILES["gfx942"], MODELS["deepseek-v3-tp8"]
ALIGN_LAUNCHES = 2  # in vLLM's C++, for more than 64 experts


class Cost(NamedTuple):
    launches: int
    scratch: int


def shape_at(ranks):
    return replace(WHOLE, experts=256 // ranks, width=2048, ranks=ranks)


def ours(shape, rows):
    x, experts = full_size(shape, rows)
    weights = torch.empty(rows, shape.top_k, device="meta")
    ids = weights.int()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cards, "profile_of", lambda _: PROFILE)
        with Work(patch) as work:
            run_experts(x, experts, weights, ids, "triton")
    return Cost(len(work.launches), sum(work.allocated[1:]))


def vllms(shape, rows):
    """Its own Python, with each compiled kernel counted in place of running."""
    (x, experts), config = full_size(shape, rows), config_for()
    theirs = TritonExperts(Block(config).experts.moe_config, FUSED_MOE_UNQUANTIZED_CONFIG)
    sizes = rows, 2 * shape.width, shape.hidden, shape.top_k, shape.id_count, shape.experts
    *sizes, _ = theirs.workspace_shapes(*sizes, None, MoEActivation.SILU)
    weights, workspaces = x.new_empty(rows, shape.top_k).float(), list(map(x.new_empty, sizes))
    given = x.clone(), x, experts.gate_up, experts.down, weights, weights.int(), MoEActivation.SILU, 256
    with pytest.MonkeyPatch.context() as patch, step(config):
        work = Work(patch)

        def counted(times=1):
            return lambda *_, **__: work.launches.extend(["kernel"] * times)

        patch.setattr(_custom_ops, "moe_align_block_size", counted(ALIGN_LAUNCHES))
        patch.setattr(fused_moe, "fused_moe_kernel", mock.MagicMock(__getitem__=lambda *_: counted()))
        theirs.activation = theirs.moe_sum = counted()
        with work:
            theirs.apply(*given, experts.expert_map, None, None, *workspaces, None, False)
    return Cost(len(work.launches), 2 * sum(map(math.prod, sizes)) + sum(work.allocated))


def row_tiles(shape, rows):
    """The first GEMM's tiles of rows, from the real schedule of even routes; and the fewest possible."""
    ids = route(torch.randn(rows, 256, generator=torch.Generator().manual_seed(0)), ROUTING)[1]
    mine = torch.arange(256).masked_fill_(torch.arange(256) >= shape.experts, -1)
    slots = launches.empty_slots(shape.top_k, shape.experts, mine)._replace(ids=ids, id_strides=ids.stride())
    height = max(16, default_tiles(shape, rows, PROFILE).up.BLOCK_M)
    schedule = scheduling.empty_schedule(slots, rows, (height, height))
    launch.run(scheduling.schedule_launches(slots, rows, schedule, None), ids.device)
    own = ids[ids < shape.experts].bincount()
    return int(schedule.up_tiles[0, 0]), int((own / height).ceil().sum())


if __name__ == "__main__":
    table = Table("EP", "Rows", "Launches", "vLLM's", "Scratch, MiB", "vLLM's", "Row tiles", "Needed")
    for ranks in (8, 32):
        for rows in (ranks, 512, 8192):
            both = ours(shape := shape_at(ranks), rows), vllms(shape, rows)
            figures = *(each.launches for each in both), *(f"{each.scratch / 2**20:.1f}" for each in both)
            table.add_row(*map(str, (ranks, rows, *figures, *row_tiles(shape, rows))))
    print(table)
