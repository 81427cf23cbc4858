"""How `audit` reads assembly, and that each of its limits can be breached."""

from dataclasses import replace

import pytest
import torch

from vllm_moe_plugin.ops.backends.base import Tile
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.defaults import default_tiles
from vllm_moe_plugin.ops.testing import assembly
from vllm_moe_plugin.ops.testing.limits import gemm_breaches
from vllm_moe_plugin.ops.testing.samples import MODELS, in_format
from vllm_moe_plugin.ops.testing.traffic import read_ratio, read_ratios

# A scan of the ids, then the weights' loop, whose second block has been moved after its exit.
LISTING = """
\t.file\t1 "/ops/kernels" "vector.py"
\t.file\t2 "/ops/formats" "words.py"
\t.loc\t1 5 0
\tv_mov_b32_e32 v0, 0
.LBB0_1: ; =>This Inner Loop Header: Depth=1
\tglobal_load_dword v1, v[2:3], off
\tv_add_u32_e32 v0, v0, v1
\ts_cbranch_scc1 .LBB0_1
.LBB0_2:
 ; =>This Inner Loop Header: Depth=1
\t.loc\t2 9 0
\tglobal_load_dwordx4 v[4:7], v[2:3], off
\ts_waitcnt vmcnt(0)
\tv_and_b32_e32 v8, s4, v4
\tv_cvt_f32_ubyte0_e32 v9, v8
\tv_mfma_f32_16x16x16_bf16 a[0:3], v[0:1], v[2:3], a[0:3]
\ts_cbranch_scc1 .LBB0_4
; %bb.3:
\tv_cvt_f16_f32_e32 v0, v0
\ts_endpgm
.LBB0_4: ;   in Loop: Header=BB0_2 Depth=1
\tv_fmac_f32_e32 v0, v9, v1
\ts_branch .LBB0_2
"""


def test_the_issue_share_of_a_loop_counted_by_hand():
    instructions = assembly.read_instructions(LISTING, assembly.in_a_format)
    # and, cvt and fmac, on 64 lanes that load 16 bytes each. An MI300X: 304 units, 2.1 GHz, 5,300 GB/s.
    by_hand = 3 * 64 / 1024 / (304 * 64 * 2.1 / 5300)
    assert assembly.issue_share(instructions, "gfx942", 64, 1024, steps=7) == pytest.approx(by_hand)
    assert [each.weight_bits for each in instructions][:6] == [0, 0, 0, 0, 128, 0]


def test_reads_counted_by_hand():
    ids = torch.tensor([[0, 0, 0, 1], [2, 2, 3, 3]])
    assert [read_ratio(ids, 4, rows) for rows in (1, 2, 16)] == [8 / 4, 5 / 4, 1]


@pytest.mark.parametrize(
    ("arch", "format", "figure", "limit", "beyond", "breach"),
    [
        ("gfx1100", "Q4_K", "issue_share", 0.6, 0.61, "issue share"),
        ("gfx1201", "fp8", "issue_share", 0.6, 0.61, "issue share"),
        ("gfx1100", "Q8_0", "issue_share", 0.6, 0.61, "issue share"),
        ("gfx90a", "Q4_K", "issue_share", 1.0, 1.01, "issue share"),
        ("gfx1100", "Q6_K", "issue_share", 1.0, 1.01, "issue share"),
        ("gfx950", "Q4_K", "issue_share", 1.56, 1.57, "issue share"),
        ("gfx942", "bf16", "fences", 0, 1, "device-wide fences"),
        ("gfx942", "bf16", "read_ratio_even", 1.15, 1.16, "under even routing"),
        ("gfx942", "bf16", "read_ratio_skewed", 1.5, 1.51, "under skewed routing"),
        ("gfx950", "bf16", "occupancy", 4, 3, "an occupancy of 3"),
    ],
)
def test_a_limit_is_a_breach(arch, format, figure, limit, beyond, breach):
    shape, fine = (
        in_format(MODELS["olmoe"][0], format),
        assembly.Statistics(0, occupancy=8, weight_load_bits=128),
    )

    def breaches(value):
        found = replace(fine, **{figure: value})
        return gemm_breaches(found, Tile(1, 4, 512, 1, 1), shape.up, shape, 1, PROFILES[arch])

    (found,) = breaches(beyond)
    assert breach in found and breaches(limit) == []


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 16, 32, 64])
def test_every_decode_range_reads_its_experts_about_once(model, tokens):
    shape = MODELS[model][0]
    even, skewed = read_ratios(shape, tokens, default_tiles(shape, tokens, PROFILES["gfx942"]).up.rows)
    assert 1 <= even <= 1.15 and 1 <= skewed <= 1.5
