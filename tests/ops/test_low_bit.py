"""`IntWeight` and `Fp4Weight`, beside values that are worked out element by element, or by torchao."""

from dataclasses import replace

import pytest
import torch

from tests.producers import modelopt_nvfp4, mxfp4
from tests.samples import assert_close, sample
from tests.stand_ins.card import run_as_on
from vllm_moe_plugin.ops import Experts, Fp4Weight, Fp8Weight, IntWeight, run_experts

backends = pytest.mark.parametrize("backend", ["reference", "torch", "triton", "hpu"])


def integers(rows, columns, bits, group, with_zero):
    codes = torch.randint(2**bits, (2, rows, columns), dtype=torch.uint8)
    scale = (1 + torch.rand(2, rows, columns // group)) * columns**-0.5 * 2 / 2**bits
    zero = torch.randint(2**bits, scale.shape, dtype=torch.uint8) if with_zero else None
    groups = torch.arange(columns) // group
    values = (codes.float() - (zero[..., groups] if with_zero else 2 ** (bits - 1))) * scale[..., groups]
    return IntWeight(
        codes if bits == 8 else codes[..., ::2] + 16 * codes[..., 1::2], scale, zero, bits
    ), values


def assert_equal_layers(backend, pairs, tokens=(1, 5)):
    packed, plain = (Experts(*matrices) for matrices in zip(*pairs, strict=True))
    for count in tokens:
        x, _, *choice = sample(count, 2, plain.down.shape[1], 32, dtype="fp32")
        assert_close(run_experts(x, packed, *choice, backend), run_experts(x, plain, *choice, "reference"))


@backends
@pytest.mark.parametrize(
    ("bits", "size", "group", "with_zero"),
    [(4, 128, 128, False), (4, 192, 96, True), (4, 36, 6, True), (8, 64, 32, True), (8, 21, 21, False)],
)
def test_any_group_that_divides_a_row(gaudi, backend, bits, size, group, with_zero):
    assert_equal_layers(backend, [integers(rows, size, bits, group, with_zero) for rows in (2 * size, size)])


@backends
@pytest.mark.parametrize(("pack", "size"), [(mxfp4, 96), (modelopt_nvfp4, 64), (modelopt_nvfp4, 48)])
def test_fp4_equals_torchaos_decoding(gaudi, backend, pack, size):
    pairs = []
    for rows in (2 * size, size):
        tensors, values = zip(*(pack(torch.randn(rows, size) / 8) for _ in range(2)), strict=True)
        stacked = [torch.stack(each) for each in zip(*(each.values() for each in tensors), strict=True)]
        pairs.append((Fp4Weight(*stacked[:3]), torch.stack(values)))
    assert_equal_layers(backend, pairs)


@pytest.mark.parametrize("tokens", [1, 5])
def test_gate_and_up_keep_their_own_global_scales(tokens):
    x, experts, *choice = sample(tokens, 2, 64, 32, dtype="fp32", format="nvfp4")
    doubled_up = replace(
        experts.gate_up, global_scale=experts.gate_up.global_scale[:, None] * torch.tensor([1, 2])
    )
    for backend in ("torch", "triton"):
        out = run_experts(x, replace(experts, gate_up=doubled_up), *choice, backend)
        assert_close(out, 2 * run_experts(x, experts, *choice, "reference"))


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_block_of_zeros_is_zero_under_any_scale(tokens, dtype):
    x, experts, *choice = sample(tokens, 2, 64, 64, dtype=dtype, format="mxfp4")
    for matrix in experts.matrices:
        matrix.data[..., :16], matrix.scale.view(torch.uint8)[..., 0] = 0, 254
    assert_close(run_experts(x, experts, *choice, "triton"), run_experts(x, experts, *choice, "reference"))


@pytest.mark.parametrize(("arch", "tokens"), [("gfx1100", 1), ("gfx942", 70)])
def test_e8m0_scales_survive_the_change_of_encoding(arch, tokens):
    x, experts, *choice = sample(tokens, 2, 128, 128, format="fp8_block128")
    powers = [each.scale.log2().round().exp2() for each in experts.matrices]
    plain = Experts(
        *(replace(each, scale=scale) for each, scale in zip(experts.matrices, powers, strict=True))
    )
    stored = [
        Fp8Weight(each.data, each.scale.to(torch.float8_e8m0fnu), each.block) for each in plain.matrices
    ]
    expected = run_experts(x, plain, *choice, "reference")
    for matrices in (stored, [each.to(torch.float8_e4m3fnuz) for each in stored]):
        assert_close(run_experts(x, Experts(*matrices), *choice), expected)
        assert_close(run_as_on(arch, x, Experts(*matrices), *choice), expected, fp8_activations=tokens > 64)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_they_cross_the_custom_op(format, backend):
    arguments = sample(3, 2, 128, 128, format=format)
    torch._dynamo.reset()
    compiled = torch.compile(run_experts, backend="eager", fullgraph=True, dynamic=True)
    assert_close(compiled(*arguments, backend), run_experts(*arguments, "reference"))


@pytest.mark.parametrize(
    ("format", "options", "overload"),
    [
        ("int4", {}, "int4_fused_weights"),
        ("mxfp4", {}, "mxfp4_fused_weights"),
        ("mxfp4", dict(activation="swigluoai", interleaved=True, biased=True), "bias_mxfp4_fused_weights"),
        ("nvfp4", {}, None),
    ],
)
def test_gaudi_takes_its_own_overloads_in_a_graph(gaudi, format, options, overload):
    x, experts, *choice = sample(9, 4, 128, 128, format=format, **options)
    experts = replace(experts, down=replace(experts.down, zero=None)) if format == "int4" else experts
    expected = run_experts(x, experts, *choice, "reference")
    for run in (run_experts, gaudi.compile(run_experts)):
        assert_close(run(x, experts, *choice, "hpu"), expected)
    assert [name for name, _ in gaudi.calls] == [overload] * bool(overload)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: IntWeight(d, torch.ones(2, 4, 3)), r"\[2, 4, 3\].*needs \[2, 4, a divisor of 64\]"),
        (lambda d: IntWeight(d, torch.ones(2, 4, 2), bits=3), "bits is 3; use one of 4, 8"),
        (lambda d: IntWeight(d.int(), torch.ones(2, 4, 2)), "int32.*uint8"),
        (lambda d: IntWeight(d, d[..., :2]), "dtype of IntWeight scale"),
        (lambda d: IntWeight(d, torch.ones(2, 4, 2), d[:, :2, :2]), r"zero has shape \[2, 2, 2\]"),
        (lambda d: Fp4Weight(d, d[..., :4]), r"expected \[2, 4, 2\] \(one for 32"),
        (lambda d: Fp4Weight(d, torch.ones(2, 4, 2)), "dtype of Fp4Weight scale"),
        (lambda d: Fp4Weight(d[..., :24], d[..., :1]), "48 values.*whole groups of 32"),
        (lambda d: Fp4Weight(d, d[..., :2], torch.ones(2)), "MXFP4 does not take"),
        (lambda d: Fp4Weight(d, d[..., :4].view(torch.float8_e4m3fn), torch.ones(3)), r"expected \[2\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 4, 32, dtype=torch.uint8))
