from dataclasses import replace

import pytest
import torch

from tests.samples import assert_close, assert_matches_reference, sample
from tests.stand_ins.card import run_as_on
from vllm_moe_plugin.ops import Experts, Fp8Weight, run_experts
from vllm_moe_plugin.ops.backends.reference import run_reference
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.measure.compare import row_error
from vllm_moe_plugin.ops.measure.rounding import as_the_weights
from vllm_moe_plugin.ops.measure.samples import with_static_scales

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FORMATS = ["fp8", "fp8_block32", "fp8_block64", "fp8_block128"]


def dequantised(weight):
    """Written apart from the format's own decoder."""
    scale, (_, rows, columns) = weight.scale, weight.data.shape
    if weight.block is None:
        return weight.data.float() * scale.reshape(len(scale), -1, 1)
    grid = scale[:, torch.arange(rows) // weight.block[0]][:, :, torch.arange(columns) // weight.block[1]]
    return weight.data.float() * grid


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize(
    ("format", "encoding"), [*zip(FORMATS, (FN, FNUZ, FN, FN), strict=True), ("per tensor", FNUZ)]
)
def test_scales_with_ragged_edges(backend, tokens, format, encoding):
    name = format.replace("per tensor", "fp8")
    x, experts, *choice = sample(tokens, 3, 200, 150, dtype="fp32", format=name, fp8=encoding)
    if format == "per tensor":
        experts = Experts(
            *(replace(each, scale=each.scale[:, 0]) for each in (experts.gate_up, experts.down))
        )
    twin = Experts(dequantised(experts.gate_up), dequantised(experts.down))
    assert_close(run_experts(x, experts, *choice, backend), run_experts(x, twin, *choice, "reference"))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bit_activations(dtype):
    assert_matches_reference("triton", *sample(5, 3, dtype=dtype, format="fp8_block128"))


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("format", FORMATS)
def test_prefill_in_fp8_where_the_card_has_it(arch, format):
    arguments = sample(70, 2, 160, 160, format=format, fp8=PROFILES[arch].fp8)
    out, expected = run_as_on(arch, *arguments), run_experts(*arguments, "reference")
    assert_close(out, expected, fp8_activations=True)
    assert row_error(out, expected) > 0.02, "the activations were not quantised"


@pytest.mark.parametrize(("arch", "tokens"), [("gfx942", 3), ("gfx90a", 70), ("gfx1100", 70)])
def test_elsewhere_activations_are_not_quantised(arch, tokens):
    arguments = sample(tokens, 2, 128, 64, format="fp8", fp8=PROFILES[arch].fp8)
    assert_close(run_as_on(arch, *arguments), run_experts(*arguments, "reference"))


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_static_activation_scales_saturate(arch):
    encoding = PROFILES[arch].fp8
    x, experts, *choice = sample(70, 2, 128, 128, format="fp8", fp8=encoding)
    experts, largest = with_static_scales(experts, 1 / 256), torch.finfo(encoding).max
    out = run_as_on(arch, x, experts, *choice)
    assert_close(out, run_reference(x, experts, *choice, (as_the_weights(largest),) * 2))
    assert row_error(out, run_reference(x, experts, *choice)) > 0.2


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("width", "block"), [(1536, 64), (512, 64), (256, 32)])
def test_eight_shards_with_finer_blocks_add_up(backend, width, block):
    """It fails if FP8 blocks do not divide under TP."""
    x, whole, *choice = sample(3, 2, 128, width, dtype="fp32", format="fp8_block128")
    up_scale, down_scale = (
        each.scale.repeat_interleave(128 // block, 1).repeat_interleave(128 // block, 2)
        for each in (whole.gate_up, whole.down)
    )

    def shard(rank):
        up = (
            each.unflatten(1, (2, 8, -1))[:, :, rank].flatten(1, 2) for each in (whole.gate_up.data, up_scale)
        )
        down = (each.chunk(8, 2)[rank] for each in (whole.down.data, down_scale))
        return Experts(Fp8Weight(*up, (block, block)), Fp8Weight(*down, (block, block)))

    total = sum(run_experts(x, shard(rank), *choice, backend) for rank in range(8))
    assert_close(total, run_experts(x, whole, *choice, "reference"))


def every_finite_byte():
    raw = torch.arange(256, dtype=torch.uint8)
    raw = torch.where(raw & 0x7F == 0x7F, 0, raw)
    return Fp8Weight(raw.view(FN).reshape(1, 256, 1), torch.tensor([0.5]), input_scale=torch.tensor(3.0))


@pytest.mark.parametrize("arch", PROFILES)
def test_every_finite_byte_survives_conversion_and_the_kernel(arch):
    """It fails if e4m3fn and e4m3fnuz are confused."""
    stored, encoding = every_finite_byte(), PROFILES[arch].fp8 or FN
    converted, values = stored.to(encoding), dequantised(stored)
    assert values.abs().max() == 224 and converted.data.dtype == encoding
    assert torch.equal(dequantised(converted), values)
    assert converted.to(encoding) is converted
    assert converted.input_scale == (6 if encoding == FNUZ else 3)
    assert replace(stored, input_scale=None).to(encoding).input_scale is None
    # The first GEMM and its activation give exactly 1, so the output is the column of bytes.
    x, up = torch.eye(1, 256).bfloat16(), torch.eye(1, 256)[None].bfloat16()
    experts = Experts(up, converted, "relu2", gated=False)
    out = run_as_on(arch, x, experts, torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32))
    assert torch.equal(out.float().flatten(), values.flatten())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: Fp8Weight(d, torch.ones(2, 3)), r"scale has shape \[2, 3\].*e4m3fn.*\[2\] or \[2, 200\]"),
        (lambda d: Fp8Weight(d, torch.ones(2, 1, 1), (128, 128)), r"needs \[2, 2, 1\]"),
        (lambda d: Fp8Weight(d, torch.ones(2, 13, 4), (16, 16)), "16; use one of 32, 64, 128"),
        (lambda d: Fp8Weight(d.to(torch.float8_e5m2), torch.ones(2)), "e5m2.*e4m3fn"),
        (lambda d: Fp8Weight(d, torch.ones(2), input_scale=torch.ones(2)), "expected one value"),
        (lambda d: Fp8Weight((d.float() + 240).to(FNUZ), torch.ones(2)).to(FN), "keep it in e4m3fnuz"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 200, 64, dtype=FN))
