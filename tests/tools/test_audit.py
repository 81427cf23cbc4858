"""Offline compiles, in a child process. ci/full audits every target, shape and format."""

import dataclasses
import itertools
import json
import re

import pytest
import torch
import triton
import triton.language as tl

from tests.samples import ACTIVATIONS, grouped
from vllm_moe_plugin.ops import Experts, Fp8Weight, IntWeight, Routing
from vllm_moe_plugin.ops.backends.base import Tiles
from vllm_moe_plugin.ops.backends.triton.cards import AMD_TARGETS, PROFILES
from vllm_moe_plugin.ops.backends.triton.launches import BoundExperts
from vllm_moe_plugin.ops.backends.triton.routing import FusedRouter
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles
from vllm_moe_plugin.ops.formats.fp8 import E8M0, FN
from vllm_moe_plugin.ops.formats.integer import LoadedIntWeight
from vllm_moe_plugin.ops.measure.samples import MODELS, Sampler, in_format
from vllm_moe_plugin.ops.spec import Shape, SharedSlots
from vllm_moe_plugin.tools import main
from vllm_moe_plugin.tools.audit import floors
from vllm_moe_plugin.tools.audit.assembly import in_a_format, read_instructions, statistics, weight_loop
from vllm_moe_plugin.tools.audit.beside_vllm import compile_side_by_side, tuned_configs
from vllm_moe_plugin.tools.audit.command import DENSE_SHAPE
from vllm_moe_plugin.tools.audit.findings import Case, audit_case, compiling_pool
from vllm_moe_plugin.tools.audit.offline import compile_for, meta_launches

pytestmark = pytest.mark.xdist_group("audit")


@pytest.fixture(scope="module")
def in_child():
    with compiling_pool(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def case(arch, format, tokens, model="qwen3-30b-a3b", tiles=None):
    shape, routing = MODELS[model]
    return Case(PROFILES[arch], model, in_format(shape, format, PROFILES[arch].fp8), routing, tokens, tiles)


@pytest.mark.parametrize("tokens", [1, 16, 4096])
@pytest.mark.parametrize(
    ("arch", "format", "model", "instruction"),
    [
        ("gfx942", "bf16", "deepseek-v3-tp8", "v_mfma"),
        ("gfx1100", "bf16", "mixtral-8x7b", "v_wmma"),
        ("gfx90a", "Q4_K", "olmoe", "v_mfma"),
        ("gfx950", "fp8_block128", "qwen3-30b-a3b", "v_mfma"),
        ("gfx1151", "Q6_K", "qwen3-30b-a3b", "v_wmma"),
        ("gfx1201", "fp8", "olmoe", "v_wmma"),
        ("gfx942", "aiter_fp8_block128", "deepseek-v3-tp8", "v_mfma"),
        ("gfx950", "aiter_bf16", "olmoe", "v_mfma"),
        ("gfx950", "mxfp4", "olmoe", "v_mfma"),
        ("gfx950", "MXFP4", "qwen3-30b-a3b", "v_mfma"),
        ("sm_90", "bf16", "olmoe", "mma"),
    ],
)
def test_the_chosen_tiles_compile_within_the_cards_limits(in_child, arch, format, model, instruction, tokens):
    """It fails if a tile overflows shared memory."""
    findings = in_child(audit_case, case(arch, format, tokens, model))
    assert [finding.violations for finding in findings if finding.violations] == []
    found = [instruction in each.statistics.matrix_instruction for each in findings if each.tile]
    assert found == [tokens > 1] * 2
    if arch != "sm_90":
        assert {each.statistics.weight_load_bits for each in findings if each.tile} == {128}


@pytest.mark.parametrize(
    ("tile", "breach"),
    [(grouped(16, 256, 128, 8, 3), "shared memory, of 65536"), (grouped(256, 256, 64, 8, 2), "spilled")],
)
def test_a_bad_tile_is_a_breach(in_child, tile, breach):
    findings = in_child(audit_case, case("gfx942", "bf16", 1, tiles=Tiles(tile, tile)))
    assert breach in " ".join(findings[1].violations)


def assembly(arch, tokens, options):
    options, profile = dict(options), PROFILES[arch]
    shape = Shape(8, 2880, 96, 2, gated=options.pop("gated", True), ranks=2)
    compile_for(profile)
    launches = meta_launches(shape, tokens, default_tiles(shape, tokens, profile), profile, **options)
    return {launch.name: launch.compile().asm["amdgcn"] for launch in launches}


@pytest.mark.parametrize("options", ACTIVATIONS[1:], ids=str)
def test_every_activation_compiles_on_a_ragged_shape(in_child, options):
    assert "v_mfma" in in_child(assembly, "gfx942", 4, options)["grouped_up"]
    assert "v_mfma" not in in_child(assembly, "gfx942", 1, options)["vector_up"]


@triton.jit
def counting(counter):
    tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu")


def fences_of_an_atomic(arch):
    compile_for(PROFILES[arch])
    return statistics(counting.warmup(torch.empty(1, dtype=torch.int32, device="meta"), grid=(1,))).fences


@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_a_real_fence_is_seen(in_child, arch):
    assert in_child(fences_of_an_atomic, arch) > 0


def loop_of(arch, format, tile, fp8_activations=False):
    profile = PROFILES[arch]
    compile_for(profile)
    shape = in_format(Shape(8, 2048, 2048, 2), format, profile.fp8)
    launches = meta_launches(shape, 512, Tiles(tile, tile, fp8_activations), profile)
    listings = [each.compile().asm["amdgcn"] for each in launches if each.gemm]
    return [[each.text for each in weight_loop(read_instructions(text, in_a_format))] for text in listings]


def test_the_options_reach_the_machine_code(in_child):
    for format, option, mark in [
        ("bf16", dict(non_temporal=True), " nt"),
        ("Q4_K", dict(non_temporal=True), " nt"),
        ("bf16", dict(kpack=2), "ds_read_b128"),
        ("bf16", dict(pingpong=True), "s_setprio"),
    ]:
        tiles = grouped(64, 64, 128), grouped(64, 64, 128, **option)
        assert [mark in " ".join(in_child(loop_of, "gfx942", format, each)[0]) for each in tiles] == [
            False,
            True,
        ]


@pytest.mark.parametrize(("format", "most"), [("fp8", 0), ("fp8_block128", 32 + 8)])
def test_fp8_rescales_once_a_block_and_never_by_channel(in_child, format, most):
    """A lane holds 32 sums, in four rows."""
    for loop in in_child(loop_of, "gfx942", format, grouped(128, 128, 128, 8), True):
        multiplies = [text for text in loop if re.match(r"v_(pk_)?(mul|fmac?|add)_f32", text)]
        assert most // 2 <= sum(2 if "_pk_" in text else 1 for text in multiplies) <= most


@pytest.mark.parametrize("format", ["bf16", "Q4_K"])
def test_upstreams_kernels_get_the_same_figures(in_child, format):
    theirs = in_child(compile_side_by_side, case("gfx942", format, 1))[0].theirs
    assert None not in dataclasses.astuple(theirs) and theirs.issue_share > 0


@pytest.mark.parametrize("arch", ["gfx90a", pytest.param("gfx1100", marks=pytest.mark.slow)])
def test_fp8_decode_is_a_quarter_of_vllms_instructions_without_fp8_hardware(in_child, arch):
    for both in in_child(compile_side_by_side, case(arch, "fp8_block128", 4)):
        assert 0 < 4 * both.ours.loop_vector_instructions <= both.theirs.loop_vector_instructions


@pytest.mark.parametrize("format", ["bf16", "fp8_block128"])
def test_the_floors_hold_at_vllms_commonest_tile_and_can_be_missed(in_child, format):
    ((config, _),) = tuned_configs("gfx942", format).most_common(1)
    for both in in_child(
        compile_side_by_side, case("gfx942", format, 512, "mixtral-8x7b"), json.loads(config)
    ):
        theirs = both.theirs
        worse = dataclasses.replace(
            theirs,
            loop_vector_instructions=2 * theirs.loop_vector_instructions + 5,
            loop_loads=2 * theirs.loop_loads + 5,
            occupancy=theirs.occupancy - 2,
        )
        assert floors.misses(both) == [] and len(floors.misses(both._replace(ours=worse))) == 3


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_floor_holds_on_every_target():
    assert main(["audit", "--beside-vllm"]) == 0


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_fp8_hardware_never_makes_decode_longer_than_widening_by_hand(in_child, arch):
    own = case(arch, "fp8", 1)
    by_hand = dataclasses.replace(own, profile=dataclasses.replace(own.profile, fp8=None))
    used, avoided = (in_child(audit_case, each)[1].statistics.instructions for each in (own, by_hand))
    assert used <= avoided


def test_what_ptx_does_not_tell_is_not_reported_as_zero(in_child):
    gemm = in_child(audit_case, case("sm_90", "bf16", 16))[1]
    assert gemm.statistics.shared_bytes > 0 and not gemm.violations
    assert (gemm.statistics.registers, gemm.statistics.spills) == (None, None)


def compiled_rarities():
    """What the sample layers lack: the interpreter accepts much that the compiler does not."""
    profile, draw = PROFILES["gfx942"], Sampler("meta")
    compile_for(profile)
    data, scale = draw.bytes(4, 256, 128), draw.normal(4, 256, 2)
    packed_zeros = draw.bytes(4, 32, 8).view(torch.int32)
    tables = [
        LoadedIntWeight(data, scale, packed_zeros),
        LoadedIntWeight(draw.bytes(4, 256, 256).view(torch.int8), scale[..., :1], None, 8),
        IntWeight(data, draw.normal(4, 256, 32)),
        Fp8Weight(draw.bytes(4, 256, 256).view(FN), draw.bytes(4, 2, 2).view(E8M0), (128, 128)),
    ]
    launches = [FusedRouter(Routing(2), SharedSlots(1, None, 1, 2)).launch(draw.normal(3, 9), None)]
    for table, tokens in itertools.product(tables, (1, 16)):
        options = dict(gated=False, gate_up_bias=draw.normal(4, 256), down_bias=draw.normal(4, 256))
        experts = Experts(table, table, weight_on_input=tokens == 1, **options)
        shape, x = Shape.of(experts, 2, torch.bfloat16), draw.normal(tokens, 256, dtype=torch.bfloat16)
        tiles = default_tiles(shape, tokens, profile)
        weights = draw.normal(tokens, 2)
        launches += BoundExperts(experts, shape, profile, tiles).launches(x, weights, weights.int(), x)
    return [statistics(launch.compile()).spills for launch in launches]


@pytest.mark.parametrize("format", ["int4_rdna3", "int4_group32_rdna3", "Q3_K"])
def test_a_register_heavy_format_prefills_without_spills_on_rdna3(in_child, format):
    findings = in_child(audit_case, case("gfx1100", format, 4096))
    assert {each.statistics.spills for each in findings} == {0}


def test_rare_layouts_and_options_compile(in_child):
    assert set(in_child(compiled_rarities)) == {0}


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_the_wait_for_the_cpu_and_a_dense_matrix(in_child, arch):
    pooled = dataclasses.replace(case(arch, "bf16", 1), resident=0.4)
    dense = Case(PROFILES[arch], "dense", in_format(DENSE_SHAPE, "Q4_K"), pooled.routing, 64)
    findings = [each for given in (pooled, dense) for each in in_child(audit_case, given)]
    assert {"post", "collect", "grouped_up"} <= {each.kernel for each in findings}
    assert not any(each.violations for each in findings)
