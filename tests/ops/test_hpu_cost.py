"""Counted on meta tensors at real shapes, before any fusion. `pytest -rP` shows the counts."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.ops.test_hpu import gathered
from vllm_moe_plugin.ops import run_experts
from vllm_moe_plugin.ops.measure.samples import Sampler, in_format
from vllm_moe_plugin.ops.spec import Shape

PACKED = {torch.uint8: 2, torch.int32: 8}


class Cost(TorchDispatchMode):
    written = flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            self.written += sum(each.nbytes for each in tree_leaves(out) if torch.is_tensor(each))
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.flops += 2 * out.numel() * args[0].shape[-1]
        elif op.overloadpacket is torch.ops.hpu.mixture_of_experts:
            # Each entry of the table meets one matrix from each list of weights.
            lists = [
                given for each, given in zip(op._schema.arguments, args, strict=False) if each.name[0] == "w"
            ]
            values = sum(
                each[0].numel() * PACKED.get(each[0].dtype, 1) for each in lists if each[0].dim() == 2
            )
            self.flops += 2 * args[1].numel() * values
        return out


def cost(shape, tokens, run=lambda *given: run_experts(*given, "hpu"), **options):
    sampler = Sampler("meta")
    x, weights = (
        sampler.normal(tokens, shape.hidden, dtype=torch.bfloat16),
        sampler.normal(tokens, shape.top_k),
    )
    experts, ids = sampler.experts(shape, **options), weights.int()
    with Cost() as counted:
        run(x, experts, weights, ids)
    return counted


@pytest.mark.parametrize("format", ["fp8", "fp8_block128"])
@pytest.mark.parametrize(("width", "tokens"), [(2048, 1), (256, 1), (256, 8)])
def test_the_fp8_gather_writes_at_most_twice_the_chosen_experts(gaudi, format, width, tokens):
    shape = in_format(Shape(256, 7168, width, 8), format)
    ratio = cost(shape, tokens, gathered).written / (tokens * 8 * 3 * 7168 * width)
    print(f"{format}, width {width}, {tokens} tokens: {ratio:.2f} times")
    assert 1 <= ratio <= 2


@pytest.mark.parametrize("format", ["bf16", "fp8"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (Shape(16, 5120, 8192, 1), dict(weight_on_input=True)),
        (Shape(128, 5120, 8192, 1), dict(weight_on_input=True)),
        (Shape(128, 2688, 1856, 6, gated=False), dict(activation="relu2")),
    ],
    ids=["Llama 4 Scout", "Llama 4 Maverick", "Nemotron-H"],
)
def test_prefill_does_at_most_half_as_many_flops_again(gaudi, format, shape, options):
    needed = 2 * 512 * shape.top_k * (3 if shape.gated else 2) * shape.hidden * shape.width
    ratio = cost(in_format(shape, format), 512, **options).flops / needed
    print(f"{format}, {shape.experts} experts, {options}: {ratio:.2f} times")
    assert 1 <= ratio <= 1.5


LAYERS = {
    "SiLU": {},
    "GELU": dict(activation="gelu_tanh"),
    "clamped SiLU": dict(limit=10.0, interleaved=True),
    "gpt-oss": dict(activation="swigluoai", interleaved=True),
}


@pytest.mark.parametrize("tokens", [1, 16, 512])
@pytest.mark.parametrize(
    ("format", "layer", "lazy"),
    [
        *itertools.product(["bf16"], LAYERS, "01"),
        *itertools.product(["fp8", "fp8_block128"], ["SiLU", "GELU"], "01"),
        *itertools.product(["fp8", "mxfp4"], ["clamped SiLU", "gpt-oss"], "1"),
        ("mxfp4", "SiLU", "1"),
    ],
)
def test_what_serves_untimed_costs_what_intels_op_alone_does(gaudi, format, layer, lazy, tokens, monkeypatch):
    """vllm-gaudi calls the op, which reads the chosen experts, and has the FLOPs that are needed."""
    monkeypatch.setenv("PT_HPU_LAZY_MODE", lazy)
    shape = in_format(Shape(288, 4096, 2048, 8), format)
    counted = cost(shape, tokens, **LAYERS[layer])
    flops = counted.flops / (2 * tokens * 8 * 3 * 4096 * 2048)
    moved = 1 + counted.written / (shape.experts_hit(tokens) * shape.expert_bytes)
    print(f"{format}, {layer}, {tokens} tokens: {flops:.2f} times the FLOPs, {moved:.3f} times the bytes")
    assert 1 <= flops <= 1.1 and moved <= 1.1
