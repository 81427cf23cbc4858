"""Small random layers, and the comparison that every test uses."""

import functools
from dataclasses import fields, replace

import torch

from vllm_moe_plugin.ops import Fp8Weight, Routing, route, run_experts
from vllm_moe_plugin.ops.backends.base import ANY_COUNT, DECODE_TOKENS, KernelConfig, Tile
from vllm_moe_plugin.ops.backends.plan import Plan, Span
from vllm_moe_plugin.ops.checks import DTYPES
from vllm_moe_plugin.ops.measure.compare import row_error, tolerance
from vllm_moe_plugin.ops.measure.samples import Sampler, in_format
from vllm_moe_plugin.ops.spec import Shape

grouped, vector = functools.partial(Tile, "grouped"), functools.partial(Tile, "vector")
ACTIVATIONS = [
    dict(activation="silu"),
    dict(activation="silu", limit=0.8),
    dict(activation="silu", interleaved=True),
    dict(activation="gelu"),
    dict(activation="gelu_tanh"),
    dict(activation="relu2", gated=False),
    dict(activation="gelu", gated=False),
    dict(activation="swigluoai", interleaved=True),
    dict(activation="swigluoai", interleaved=True, limit=0.8, alpha=1.3),
    dict(activation="swigluoai", limit=0.8, up_offset=0.0),
    dict(activation="swiglustep", limit=0.5),
    dict(activation="situ", limit=0.7, up_limit=1.5),
]
ROUTINGS = [
    Routing(2),
    Routing(3, renormalize=False),
    Routing(2, "sigmoid", scale=1.5),
    Routing(3, "sigmoid", True, 4, 2, 2.5),
    Routing(2, "softmax", False, 2, 1),
    Routing(2, "sqrtsoftplus"),
]


def sample(
    tokens=33, experts=8, hidden=256, width=128, top_k=2, dtype="bf16", format=None, seed=0, **options
):
    """The arguments of `run_experts`."""
    fp8, biased = options.pop("fp8", None), options.pop("biased", False)
    shape = Shape(experts, hidden, width, top_k, dtype, gated=options.pop("gated", True))
    shape, sampler = in_format(shape, format or dtype, fp8), Sampler("cpu", seed)
    if biased:
        for name, gemm in (("gate_up_bias", shape.up), ("down_bias", shape.down)):
            options[name] = sampler.normal(experts, gemm.outputs, dtype=DTYPES[dtype]) / 2
    table = sampler.experts(shape, **options)
    weights, ids = route(sampler.logits(tokens, table.id_count), Routing(top_k))
    return sampler.normal(tokens, hidden, dtype=DTYPES[dtype]), table, weights, ids


def contender(backend):
    """A rival for `bench`: the same block, with its routed experts on that back end."""

    def prepare(layer, subject):
        def routed(x, logits):
            choice = route(logits, layer.routing, layer.bias, backend)
            return run_experts(x, subject.source.experts(), *choice, backend)

        return lambda batch: subject.surroundings.around(routed, batch.x, batch.logits, fused=False)

    return prepare


def moved(value, device):
    """A tensor, an Fp8Weight or an Experts on another device."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, Fp8Weight) or hasattr(value, "gate_up"):
        return replace(
            value, **{each.name: moved(getattr(value, each.name), device) for each in fields(value)}
        )
    return value


def assert_close(actual, expected, fp8_activations=False):
    assert expected.abs().sum() > 0, "zeros would pass"
    assert row_error(actual, expected) <= tolerance(actual.dtype, fp8_activations)


def assert_matches_reference(backend, *arguments):
    actual = run_experts(*arguments, backend)
    assert (actual.shape, actual.dtype) == (arguments[0].shape, arguments[0].dtype)
    assert_close(actual, run_experts(*arguments, "reference"))
    return actual


def by_phase(backend, reason="", decode=True, prefill=True, **why):
    """A plan of two ranges."""
    if backend is None:
        return Plan((Span(reason=reason, **why),))
    kept = {DECODE_TOKENS: decode, ANY_COUNT: prefill}
    return Plan(
        tuple(Span(n, (KernelConfig(backend),)) if kept[n] else Span(n, (), reason, **why) for n in kept)
    )
