"""How `audit` reads assembly, and that each of its gates can be breached."""

from dataclasses import replace

import pytest
import torch

from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles
from vllm_moe_plugin.ops.measure.samples import MODELS
from vllm_moe_plugin.tools.audit import assembly
from vllm_moe_plugin.tools.audit.findings import violations
from vllm_moe_plugin.tools.audit.traffic import read_ratio, read_ratios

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
    vector, *others = assembly.step_costs(instructions, steps=7)
    assert (vector, *others) == (3, 1, 1)
    assert assembly.issue_share(vector * 64, 1024, "gfx942") == pytest.approx(by_hand)
    assert [each.weight_bits for each in instructions][:6] == [0, 0, 0, 0, 128, 0]


def test_reads_counted_by_hand():
    ids = torch.tensor([[0, 0, 0, 1], [2, 2, 3, 3]])
    assert [read_ratio(ids, 4, rows) for rows in (1, 2, 16)] == [8 / 4, 5 / 4, 1]


@pytest.mark.parametrize(
    ("figure", "limit", "breach"),
    [("shared_bytes", 65536, "shared memory"), ("spills", 0, "spilled"), ("fences", 0, "device-wide fences")],
)
def test_facts_are_gates_and_models_are_not(figure, limit, breach):
    slow = assembly.KernelStatistics(0, occupancy=1, issue_share=9.0, read_ratio_even=4.0)
    (found,) = violations(replace(slow, **{figure: limit + 1}), PROFILES["gfx942"])
    assert breach in found and violations(replace(slow, **{figure: limit}), PROFILES["gfx942"]) == []


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 16, 32, 64])
def test_every_decode_range_reads_its_experts_about_once(model, tokens):
    shape = MODELS[model][0]
    even, skewed = read_ratios(shape, tokens, default_tiles(shape, tokens, PROFILES["gfx942"]).up.BLOCK_M)
    assert 1 <= even <= 1.15 and 1 <= skewed <= 1.5
