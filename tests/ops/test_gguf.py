from dataclasses import replace

import gguf
import pytest
import torch

from tests.llama_cpp import quantised_by_ggml
from tests.ops.cpu_kernels import decoded_by_gguf
from tests.samples import assert_close, assert_matches_reference, sample
from tests.stand_ins.card import run_as_on
from vllm_moe_plugin.ops import Experts, GgufWeight, run_experts
from vllm_moe_plugin.ops.formats import GgufPair
from vllm_moe_plugin.ops.formats.gguf import GGML_TYPES

TYPES = list(GGML_TYPES)


@pytest.mark.parametrize("name", TYPES)
def test_a_blocks_size_is_the_librarys(name):
    block = GGML_TYPES[name].block
    assert (block.values, block.size) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@pytest.mark.parametrize("name", TYPES)
def test_the_plain_decoder_equals_the_librarys(name):
    weight = sample(1, 2, 512, 256, format=name)[1].gate_up
    torch.testing.assert_close(
        weight.decode(slice(None), torch.float32), decoded_by_gguf(weight), rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize(("first", "second"), [*zip(TYPES, TYPES[4:] + TYPES[:4], strict=True)])
def test_mixed_types_in_one_layer(backend, tokens, first, second):
    x, experts, *choice = sample(tokens, 2, 512, 256, dtype="fp32", format=first)
    experts = replace(experts, down=sample(1, 2, 512, 256, format=second)[1].down)
    twin = Experts(decoded_by_gguf(experts.gate_up), decoded_by_gguf(experts.down))
    assert_close(run_experts(x, experts, *choice, backend), run_experts(x, twin, *choice, "reference"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TYPES if name.startswith(("IQ", "MX"))])
def test_blocks_from_ggmls_own_quantiser(name):
    x, dense, *choice = sample(70, 2, 256, 256, dtype="fp32")
    up, down = (GgufWeight(quantised_by_ggml(table, name), name) for table in (dense.gate_up, dense.down))
    twin = Experts(decoded_by_gguf(up), decoded_by_gguf(down))
    assert (twin.down - dense.down).norm() < 0.6 * dense.down.norm()
    torch.testing.assert_close(up.decode(slice(None), torch.float32), twin.gate_up, rtol=1e-6, atol=1e-8)
    for tokens in (1, 70):
        rows, weights, ids = (each[:tokens] for each in (x, *choice))
        expected = run_experts(rows, twin, weights, ids, "reference")
        for backend in ("cpu", "triton"):
            assert_close(run_experts(rows, Experts(up, down), weights, ids, backend), expected)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("gate", "up", "tokens", "alternating"),
    [
        ("Q6_K", "IQ1_M", 1, False),
        ("MXFP4", "Q4_K", 5, True),
        ("IQ2_XS", "IQ3_S", 5, False),
        ("F16", "Q8_0", 1, True),
    ],
)
def test_gate_and_up_in_different_types(backend, gate, up, tokens, alternating):
    x, experts, *choice = sample(tokens, 2, 256, 256, dtype="fp32")
    halves = [sample(1, 2, 256, 256, format=name)[1].down for name in (gate, up)]
    plain = torch.stack(list(map(decoded_by_gguf, halves)), 2 if alternating else 1).flatten(1, 2)
    ours, twin = (
        Experts(table, experts.down, interleaved=alternating)
        for table in (GgufPair.of(*halves, alternating), plain)
    )
    assert_close(run_experts(x, ours, *choice, backend), run_experts(x, twin, *choice, "reference"))


@pytest.mark.parametrize("name", ["Q5_1", "Q3_K", "Q6_K", "IQ4_XS", "IQ1_M", "F16"])
def test_steps_shorter_than_a_block(name):
    arguments = sample(70, 1, 256, 256, top_k=1, format=name)
    assert_close(run_as_on("gfx1100", *arguments), run_experts(*arguments, "reference"))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_leading_dimensions_and_an_expert_map(backend, dtype):
    expert_map = torch.tensor([1, -1, 0, 2])
    x, experts, weights, ids = sample(6, 3, 96, 160, dtype=dtype, format="Q4_0", expert_map=expert_map)
    x, weights, ids = (each.unflatten(0, (2, 3)) for each in (x, weights, ids))
    assert_matches_reference(backend, x, experts, weights, ids)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: GgufWeight(d, "TQ2_0"), "GgufWeight data is 'TQ2_0'.*Q4_K"),
        (lambda d: GgufWeight(d, "Q6_K"), r"\(Q6_K\) has rows of 288 bytes; expected a multiple of 210"),
        (lambda d: GgufWeight(d.float(), "Q4_K"), "float32.*uint8"),
        (lambda d: GgufWeight(d[:, :, 1:145], "Q4_K"), "multiple of 4 bytes"),
        (lambda d: Experts(GgufWeight(d, "Q4_K"), GgufWeight(d, "Q4_0")), r"gate_up \(Q4_K\).*down \(Q4_0\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 4, 288, dtype=torch.uint8))
