"""Seeded property tests of both forms, with every card's own kind of tile and NaN in all scratch memory."""

import random

import pytest
import torch

from ci.gpu_checks import poisoned_scratch
from tests.samples import ACTIVATIONS, assert_close, sample
from tests.stand_ins.card import run_as_on
from tests.stand_ins.rocm import shuffle_weight
from vllm_moe_plugin.ops import Experts, Routing, run_experts
from vllm_moe_plugin.ops.backends.base import Tile, Tiles
from vllm_moe_plugin.ops.backends.prepared import BACKENDS
from vllm_moe_plugin.ops.backends.routers import BoundRouter
from vllm_moe_plugin.ops.formats import FORMATS, ShuffledFp8Weight, ShuffledWeight
from vllm_moe_plugin.ops.spec import SharedSlots


def random_tiles(pick, form, piece, width):
    if form == "vector":
        across, each = pick.choice([4, 8]), pick.choice([1, 2])
        return Tiles(*[Tile(1, 128 * each, across * piece, 128 * across // 32, 1)] * 2)
    up, down = (Tile(pick.choice([16, 32]), 256, 32, 4, 1) for _ in "ud")
    return Tiles(
        up._replace(depth=128), down._replace(depth=64, splits=pick.choice([1, 2]) if width % 128 == 0 else 1)
    )


@pytest.mark.parametrize("form", ["vector", "grouped"])
@pytest.mark.parametrize("format", FORMATS)
def test_any_layer_equals_the_reference(form, format):
    pick, described = random.Random(f"{form} {format}"), FORMATS[format]
    unit = 128 if described.is_packed or described.scale_block or described.shuffled else 1
    hidden, width = (
        max(unit, described.block_values) * pick.randint(1, 200 if unit == 1 else 1) for _ in "hw"
    )
    if described.slow:
        hidden, width = 48, 80
    dtype = described.plain_name if described.family == "dense" else pick.choice(["bf16", "fp16", "fp32"])
    options = dict(pick.choice(ACTIVATIONS), biased=pick.random() < 0.5, weight_on_input=pick.random() < 0.3)
    options["expert_map"] = pick.choice([None, torch.tensor([1, -1, 0, -1])])
    tokens = pick.randint(1, 2) if form == "vector" else pick.randint(3, 40)
    x, experts, weights, ids = sample(tokens, 2, hidden, width, 2, dtype, format, **options)
    ids[0] = torch.tensor(pick.choice([[0, 0], [-1, 0], [0, 1]]))
    tiles = random_tiles(pick, form, described.piece, width)
    if described.scale_block and form == "grouped":
        tiles = Tiles(*(tile._replace(depth=min(tile.depth, described.scale_block)) for tile in tiles))
    with poisoned_scratch():
        out = run_as_on(pick.choice(["gfx1100", "sm_75"]), x, experts, weights, ids, tiles)
    assert_close(out, run_experts(x, experts, weights, ids, "reference"))


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_batch_with_no_expert_here_gives_zeros(tokens):
    x, experts, weights, ids = sample(tokens, 4, 64, 40, biased=True)
    with poisoned_scratch():
        assert not run_experts(x, experts, weights, torch.full_like(ids, -1), "triton").any()


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("format", ["bf16", "fp8_block128"])
def test_aiters_order_gives_the_plain_tables_result(backend, tokens, format):
    x, plain, *choice = sample(tokens, 3, format=format)
    kind = ShuffledWeight if format == "bf16" else ShuffledFp8Weight
    shuffled = Experts(*(kind(**vars(each) | {"data": shuffle_weight(each.data)}) for each in plain.matrices))
    assert_close(run_experts(x, shuffled, *choice, backend), run_experts(x, plain, *choice, "reference"))


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
@pytest.mark.parametrize("weight", [0.4, None])
def test_shared_slots_and_padding(backend, weight, monkeypatch):
    monkeypatch.setattr(
        "vllm_moe_plugin.ops.backends.routers.padding_rows", lambda _: torch.tensor([False] * 3 + [True])
    )
    logits = torch.tensor([[0.0, 9, 0, 1, *[0.0, 99][: 2 * (weight is None)]]] * 4)
    router = BoundRouter(
        BACKENDS[backend], Routing(1), SharedSlots(2, weight, rank=1, ranks=2), skips_padding=True
    )
    for run in (router, torch.compile(router.__call__, backend="eager", fullgraph=True)):
        weights, ids = run(logits, None)
        assert ids.tolist() == [[1, -1, -1], [1, 4, 5], [1, -1, -1], [-1, -1, -1]]
        assert weights[1].tolist() == pytest.approx([1, 0.4, 0.4] if weight else [1, 0.5, 1])
