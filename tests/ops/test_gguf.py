from dataclasses import replace

import gguf
import pytest
import torch

from tests.samples import assert_close, assert_matches_reference, sample
from tests.stand_ins.card import run_as_on
from vllm_moe_plugin.ops import Experts, GgufWeight, run_experts
from vllm_moe_plugin.ops.formats.gguf import GGML_TYPES

TYPES = list(GGML_TYPES)


def decoded_by_gguf(weight):
    return torch.tensor(gguf.dequantize(weight.data.numpy(), gguf.GGMLQuantizationType[weight.ggml_type]))


@pytest.mark.parametrize("name", TYPES)
def test_the_plain_decoder_equals_the_librarys(name):
    weight = sample(1, 2, 512, 256, format=name)[1].gate_up
    torch.testing.assert_close(
        weight.decode(slice(None), torch.float32), decoded_by_gguf(weight), rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize(("first", "second"), [*zip(TYPES, TYPES[4:] + TYPES[:4], strict=True)])
def test_mixed_types_in_one_layer(backend, tokens, first, second):
    x, experts, *choice = sample(tokens, 2, 512, 256, dtype="fp32", format=first)
    experts = replace(experts, down=sample(1, 2, 512, 256, format=second)[1].down)
    twin = Experts(decoded_by_gguf(experts.gate_up), decoded_by_gguf(experts.down))
    assert_close(run_experts(x, experts, *choice, backend), run_experts(x, twin, *choice, "reference"))


@pytest.mark.parametrize("name", ["Q5_1", "Q3_K", "Q6_K", "IQ4_XS", "F16"])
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
        (lambda d: GgufWeight(d, "IQ2_XS"), "GgufWeight data is 'IQ2_XS'.*Q4_K"),
        (lambda d: GgufWeight(d, "MXFP4"), "'MXFP4'"),
        (lambda d: GgufWeight(d, "Q6_K"), r"\(Q6_K\) has rows of 288 bytes; expected a multiple of 210"),
        (lambda d: GgufWeight(d.float(), "Q4_K"), "float32.*uint8"),
        (lambda d: GgufWeight(d[:, :, 1:145], "Q4_K"), "multiple of 4 bytes"),
        (lambda d: Experts(GgufWeight(d, "Q4_K"), GgufWeight(d, "Q4_0")), r"gate_up \(Q4_K\).*down \(Q4_0\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 4, 288, dtype=torch.uint8))
