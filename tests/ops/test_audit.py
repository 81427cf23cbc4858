"""Offline compiles, in a child process. ci/full audits every target, shape and format."""

import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest

from tests.samples import ACTIVATIONS
from vllm_moe_plugin.ops.backends.base import Tile, Tiles
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.defaults import default_tiles
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.ops.testing.audit import Case, audit_case, compiling_pool
from vllm_moe_plugin.ops.testing.offline import compile_for, meta_launches
from vllm_moe_plugin.ops.testing.samples import MODELS, in_format
from vllm_moe_plugin.tools.rivals.beside_vllm import compile_side_by_side

pytestmark = pytest.mark.xdist_group("audit")


@pytest.fixture(scope="module")
def in_child():
    with compiling_pool(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def case(arch, format, tokens, model="qwen3-30b-a3b", tiles=None):
    shape, routing = MODELS[model]
    return Case(PROFILES[arch], model, in_format(shape, format, PROFILES[arch].fp8), routing, tokens, tiles)


@pytest.mark.fault(row=17)
@pytest.mark.parametrize("tokens", [1, 4096])
@pytest.mark.parametrize(
    ("arch", "format", "model", "instruction"),
    [
        ("gfx942", "bf16", "deepseek-v3-tp8", "v_mfma"),
        ("gfx1100", "bf16", "mixtral-8x7b", "v_wmma"),
        ("gfx90a", "Q4_K", "olmoe", "v_mfma"),
        ("gfx950", "fp8_block128", "qwen3-30b-a3b", "v_mfma"),
        ("gfx1151", "Q6_K", "qwen3-30b-a3b", "v_wmma"),
        ("gfx1201", "fp8", "olmoe", "v_wmma"),
        ("sm_90", "bf16", "olmoe", "mma"),
    ],
)
def test_the_chosen_tiles_compile_within_the_cards_limits(in_child, arch, format, model, instruction, tokens):
    findings = in_child(audit_case, case(arch, format, tokens, model))
    assert [finding.breaches for finding in findings if finding.breaches] == []
    assert [instruction in each.statistics.matrix_instruction for each in findings if each.tile] == [True] * 2


@pytest.mark.parametrize(
    ("tile", "breach"),
    [(Tile(16, 256, 128, 8, 3), "shared memory, of 65536"), (Tile(16, 16, 32, 4, 2), "-bit weight loads")],
)
def test_a_bad_tile_is_a_breach(in_child, tile, breach):
    findings = in_child(audit_case, case("gfx942", "bf16", 1, tiles=Tiles(tile, tile)))
    assert breach in " ".join(findings[1].breaches)


def assembly(arch, tokens, options):
    options, profile = dict(options), PROFILES[arch]
    shape = Shape(8, 2880, 96, 2, gated=options.pop("gated", True), ranks=2)
    compile_for(profile)
    launches = meta_launches(shape, tokens, default_tiles(shape, tokens, profile), profile, **options)
    return {launch.name: launch.compile().asm["amdgcn"] for launch in launches}


@pytest.mark.parametrize("options", ACTIVATIONS[1:], ids=str)
def test_every_activation_compiles_on_a_ragged_shape(in_child, options):
    assert "v_mfma" in in_child(assembly, "gfx942", 4, options)["decode_up"]


@pytest.mark.parametrize(("arch", "wait"), [("gfx942", r"vmcnt\(0\)"), ("gfx1100", "s_waitcnt_vscnt")])
def test_stores_have_landed_before_a_program_reports_them(in_child, arch, wait):
    """The interpreter runs programs in turn, so it could never show this race."""
    before_atomic = re.split(r"\t\w+_atomic_add", in_child(assembly, arch, 4, {})["decode_down"])[0]
    after_last_store = re.split(r"\t(?:global|buffer)_store", before_atomic)[-1]
    assert re.search(rf"{wait}.*\ts_barrier", after_last_store, re.S)


@pytest.mark.parametrize("arch", ["gfx90a", pytest.param("gfx1100", marks=pytest.mark.slow)])
def test_fp8_decode_is_a_quarter_of_vllms_instructions_without_fp8_hardware(in_child, arch):
    package = Path(importlib.util.find_spec("vllm").origin).parent
    both = in_child(compile_side_by_side, package, case(arch, "fp8_block128", 4))
    assert 0 < 4 * both.plugin_at_vllm_tile.instructions <= both.vllm.instructions


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_fp8_hardware_never_makes_decode_longer_than_widening_by_hand(in_child, arch):
    own = case(arch, "fp8", 4)
    by_hand = dataclasses.replace(own, profile=dataclasses.replace(own.profile, fp8=None))
    used, avoided = (in_child(audit_case, each)[1].statistics.instructions for each in (own, by_hand))
    assert used <= avoided


def test_what_ptx_does_not_tell_is_not_reported_as_zero(in_child):
    gemm = in_child(audit_case, case("sm_90", "bf16", 4))[1]
    assert gemm.statistics.shared_bytes > 0 and not gemm.breaches
    assert (gemm.statistics.registers, gemm.statistics.spills) == (None, None)
