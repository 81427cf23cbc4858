"""What a caller's surroundings and slips must not turn into a wrong result."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.samples import ACTIVATIONS, assert_close, sample
from tests.stand_ins.card import run_as_on
from vllm_moe_plugin.ops import Experts, Fp8Weight, GgufWeight, Routing, route, run_experts
from vllm_moe_plugin.ops.backends.torch.static import run_dense, run_gathered

backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def small(tokens=5, **options):
    return sample(tokens, 8, 64, 32, **options)


def compiled(function, backend="eager", **options):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@backends
@pytest.mark.parametrize("name", ["x", "weights", "down", "down_bias"])
@pytest.mark.parametrize("run", [run_experts, "compiled"])
def test_a_missing_gradient_is_refused_by_name(backend, name, run):
    x, experts, weights, ids = small(biased=True)
    dict(x=x, weights=weights, down=experts.down, down_bias=experts.down_bias)[name].requires_grad_()
    run = compiled(run_experts, "aot_eager") if run == "compiled" else run
    out = run(x, experts, weights, ids, backend)
    assert_close(out, run_experts(x, experts, weights, ids, "reference"))  # inference still works
    with pytest.raises(ValueError, match=f"gradient is required of {name},.*backend='reference'"):
        (out + x).sum().backward()


def test_the_fused_router_refuses_gradients_and_the_reference_has_them():
    x, experts, *_ = small(dtype="fp32")
    logits = torch.randn(5, 8, requires_grad=True)
    with pytest.raises(ValueError, match="required of logits"):
        route(logits, Routing(2), backend="triton")[0].sum().backward()
    run_experts(x, experts, *route(logits, Routing(2)), "reference").sum().backward()
    assert logits.grad.any()


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("form", ["torch", "triton", run_gathered, run_dense])
def test_an_output_beyond_fp16_is_weighed_before_it_is_narrowed(form, tokens):
    # relu2 gives 100 in each of 32 places, and each output sums them times 32: 102,400.
    experts = Experts(
        torch.full((8, 32, 64), 10 / 64).half(), torch.full((8, 64, 32), 32.0).half(), "relu2", gated=False
    )
    x, weights, ids = (
        torch.ones(tokens, 64).half(),
        torch.full((tokens, 2), 0.05),
        torch.tensor([[0, 1]] * tokens),
    )
    out = form(experts, x, weights, ids) if callable(form) else run_experts(x, experts, weights, ids, form)
    assert_close(out, torch.full((tokens, 64), 10240.0))


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("hidden", [64, 72])
@pytest.mark.parametrize(
    ("encoding", "byte"),
    [(torch.float8_e4m3fn, 0x7F), (torch.float8_e4m3fn, 0xFF), (torch.float8_e4m3fnuz, 0x80)],
)
def test_fp8s_nan_stays_nan(tokens, hidden, encoding, byte):
    x, experts, weights, ids = sample(tokens, 2, 32, hidden, format="fp8", fp8=encoding)
    for column in range(4):  # each place in a word
        experts.down.data.view(torch.uint8)[:, column, 8 + column] = byte
    for out in (
        run_experts(x, experts, weights, ids, "triton"),
        run_as_on("gfx1100", x, experts, weights, ids),
    ):
        assert out[:, :4].isnan().all() and out[:, 4:].isfinite().all()


@pytest.mark.parametrize("backend", ["torch", "triton", "hpu"])
@pytest.mark.parametrize(
    "options", [ACTIVATIONS[1], ACTIVATIONS[8], ACTIVATIONS[-1], dict(format="fp8_block32")], ids=str
)
def test_dynamic_shapes_compile_with_every_kind_of_option(gaudi, backend, options):
    x, experts, *_ = small(**options)

    def layer(x, logits, experts, routing, backend):
        return run_experts(x, experts, *route(logits, routing, backend=backend), backend)

    arguments = x, torch.randn(5, 8), experts, Routing(2, "sigmoid", True, 2, 1, 2.5)
    assert_close(compiled(layer, dynamic=True)(*arguments, backend), layer(*arguments, "reference"))


@backends
def test_an_id_past_the_table_is_refused_when_compiled_too(backend):
    x, experts, weights, ids = small()
    ids[0, 0] = 8
    with pytest.raises(ValueError, match="ids holds 8; use 0 to 7"):
        compiled(run_experts)(x, experts, weights, ids, backend)


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
@pytest.mark.parametrize(
    "around", [lambda: torch.device("meta"), lambda: torch.autocast("cpu")], ids=["meta", "autocast"]
)
@pytest.mark.parametrize("format", ["fp32", "IQ4_NL"])
def test_the_default_device_and_autocast_change_nothing(backend, around, format):
    (x, experts, *_), logits = small(dtype="fp32", format=format), torch.randn(5, 8)

    def layer():
        return run_experts(
            x, experts, *route(logits, Routing(2, "sigmoid", True, 4, 2), backend=backend), backend
        )

    with around():
        inside = layer()
    assert torch.equal(inside, layer())


@pytest.mark.parametrize("wrong", [[[1.0]], np.ones((5, 2)), None], ids=["list", "ndarray", "NoneType"])
def test_what_is_no_tensor_is_named(wrong):
    x, experts, weights, ids = small(format="fp8")
    calls = {
        "x": lambda: run_experts(wrong, experts, weights, ids),
        "experts": lambda: run_experts(x, wrong, weights, ids),
        "weights": lambda: run_experts(x, experts, wrong, ids),
        "ids": lambda: run_experts(x, experts, weights, wrong),
        "logits": lambda: route(wrong, Routing(2)),
        "routing": lambda: route(x, wrong),
        "down": lambda: replace(experts, down=wrong),
        "data": lambda: GgufWeight(wrong, "Q4_0"),
        "scale": lambda: Fp8Weight(experts.down.data, wrong),
    }
    if wrong is not None:
        calls["bias"] = lambda: route(x, Routing(2), wrong)
        calls["input_scale"] = lambda: replace(experts.down, input_scale=wrong)
        calls |= {
            name: lambda name=name: replace(experts, **{name: wrong}) for name in ("down_bias", "expert_map")
        }
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"^{name} is a {type(wrong).__name__}; (it must be|pass) a"):
            call()
