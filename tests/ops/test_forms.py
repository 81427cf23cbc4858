"""Seeded property tests of both forms, with every card's own kind of tile and NaN in all scratch memory."""

import random
from dataclasses import replace

import pytest
import torch

from ci.gpu_checks import poisoned_scratch
from tests.samples import ACTIVATIONS, assert_close, grouped, sample, vector
from tests.stand_ins.card import run_as_on
from tests.stand_ins.rocm import shuffle_weight
from vllm_moe_plugin.ops import Experts, Fp4Weight, Routing, run_experts
from vllm_moe_plugin.ops.backends.base import Tiles
from vllm_moe_plugin.ops.backends.prepared import BACKENDS
from vllm_moe_plugin.ops.backends.routers import BoundRouter
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.problem import problems
from vllm_moe_plugin.ops.backends.triton.tiles import offered_tiles
from vllm_moe_plugin.ops.formats import FORMATS, ShuffledFp8Weight, ShuffledWeight
from vllm_moe_plugin.ops.measure.samples import in_format
from vllm_moe_plugin.ops.spec import Shape, SharedSlots


def random_tile(pick, form, problem):
    piece, temporal = problem.gemm.format.piece, pick.random() < 0.5
    if form == "vector":
        across, each = pick.choice([4, 8]), pick.choice([1, 2])
        return vector(1, 128 * each, across * piece, 128 * across // 32, 1, non_temporal=temporal)
    depth = min(pick.choice([64, 128, 256, 512]), problem.gemm.format.scale_block or 512)
    splits = (
        pick.choice([1, 2]) if depth >= 64 and (problem.first or problem.gemm.depth % (2 * depth) == 0) else 1
    )
    return grouped(pick.choice([16, 32]), pick.choice([128, 256, 512]), depth, splits, 2, splits, temporal)


@pytest.mark.parametrize("form", ["vector", "grouped"])
@pytest.mark.parametrize("format", FORMATS)
def test_any_layer_equals_the_reference(form, format):
    pick, described = random.Random(f"{form} {format}"), FORMATS[format]
    unit = 32 if described.is_packed or described.scale_block or described.shuffled else 1
    hidden, width = (
        max(unit, described.block_values) * pick.randint(1, max(2, 200 // max(unit, described.block_values)))
        for _ in "hw"
    )
    if described.slow:
        hidden, width = 48, 80
    dtype = described.plain_name if described.family == "dense" else pick.choice(["bf16", "fp16", "fp32"])
    options = dict(pick.choice(ACTIVATIONS), biased=pick.random() < 0.5, weight_on_input=pick.random() < 0.3)
    options["expert_map"] = pick.choice([None, torch.tensor([1, -1, 0, -1])])
    tokens = pick.randint(1, 2) if form == "vector" else pick.randint(3, 40)
    x, experts, weights, ids = sample(tokens, 2, hidden, width, 2, dtype, format, **options)
    ids[0] = torch.tensor(pick.choice([[0, 0], [-1, 0], [0, 1]]))
    arch = pick.choice(["gfx1100", "sm_75"] if form == "vector" else ["gfx1100", "gfx942", "gfx950"])
    up, down = problems(Shape.of(experts, 2, x.dtype), tokens, PROFILES[arch], False)
    forms = pick.choice([(form, form), (form, "grouped"), ("grouped", form)])
    with poisoned_scratch():
        tiles = Tiles(random_tile(pick, forms[0], up), random_tile(pick, forms[1], down))
        out = run_as_on(arch, x, experts, weights, ids, tiles)
    assert_close(out, run_experts(x, experts, weights, ids, "reference"))


@pytest.mark.parametrize("format", ["fp8", "fp8_block128", "fp8_block32"])
@pytest.mark.parametrize("seed", range(4))
def test_fp8_activations_with_any_pair_of_tiles(format, seed):
    pick, card = random.Random(f"{format} {seed}"), PROFILES["gfx950"]
    options = dict(pick.choice(ACTIVATIONS), biased=seed == 0, expert_map=torch.tensor([1, -1, 0]))
    x, experts, *choice = sample(
        9, 2, 32 * pick.randint(4, 9), pick.choice([96, 128, 384]), format=format, **options
    )
    up, down = problems(Shape.of(experts, 2, x.dtype), 9, card, True)
    tiles = Tiles(random_tile(pick, "grouped", up), random_tile(pick, "grouped", down), fp8_activations=True)
    with poisoned_scratch():
        out = run_as_on("gfx950", x, experts, *choice, tiles)
    assert_close(out, run_experts(x, experts, *choice, "reference"), fp8_activations=True)


@pytest.mark.parametrize(
    ("arch", "format"), [("gfx950", "mxfp4"), ("gfx942", "int4_group32"), ("gfx1201", "mxfp4")]
)
def test_gpt_oss_steps_deep_and_masks_its_last_step(arch, format):
    real = in_format(Shape(128, 2880, 2880, 4), format)
    offered = offered_tiles(real, 16, PROFILES[arch])
    assert min(offered[0].up.BLOCK_K, offered[0].down.BLOCK_K) >= 256
    x, experts, *choice = sample(3, 1, 2880, 32, 1, format=format)
    expected = run_experts(x, experts, *choice, "reference")
    for tiles in offered:
        tiles = Tiles(replace(tiles.up, BLOCK_N=64), grouped(16, 1024, 32))
        assert_close(run_as_on(arch, x, experts, *choice, tiles), expected)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_block_of_zeros_is_zero_under_any_mx_scale(dtype, tokens):
    x, experts, *choice = sample(tokens, 2, 64, 32, dtype=dtype, format="mxfp4")
    data, scale = experts.gate_up.data.clone(), experts.gate_up.scale.clone()
    data[:, :, :16], scale[:, :, 0] = 0, 250
    experts = replace(experts, gate_up=Fp4Weight(data, scale))
    assert_close(run_experts(x, experts, *choice, "triton"), run_experts(x, experts, *choice, "reference"))


def test_truncating_scaled_weights_is_unbiased():
    x, experts, *choice = sample(64, 2, 512, 256, format="Q8_0", gated=False, activation="relu2")
    out, expected = (run_experts(x, experts, *choice, name).double() for name in ("triton", "reference"))
    assert abs((out * expected).sum() / expected.square().sum() - 1) < 1e-3  # plain truncation gives 8e-3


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
