"""`run_experts` remembers a call that has passed its checks. Nothing wrong may slip in behind one."""

from dataclasses import replace

import pytest
import torch

from tests.samples import assert_close, assert_matches_reference, sample
from vllm_moe_plugin.ops import CachedExperts, Routing, front, route, run_experts


@pytest.fixture
def passed():
    """Gives the arguments of a call that has just run on the `cpu` back end."""
    arguments = sample(3, 8, 64, 32, dtype="fp32", biased=True)
    run_experts(*arguments, "cpu")
    return arguments


def test_a_like_call_is_not_checked_again(passed, monkeypatch):
    x, experts, weights, ids = passed
    expected = run_experts(-x, experts, weights, ids.flip(0), "reference")
    run_experts(*passed, "cpu")
    monkeypatch.setattr(front, "_check_and_run", None)
    assert_close(run_experts(-x, experts, weights, ids.flip(0), "cpu"), expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[:, :32], "x has shape"),
        ("x", lambda x: x[:2], "ids has shape"),
        ("x", torch.Tensor.half, "x is torch.float16"),
        ("weights", lambda weights: weights[:, :1], "weights has shape"),
        ("weights", torch.Tensor.double, "dtype of weights"),
        ("weights", lambda weights: weights.to("meta"), "weights is on meta"),
        ("ids", torch.Tensor.short, "dtype of ids"),
        ("ids", lambda ids: torch.full_like(ids, 8), "ids holds 8"),
        ("ids", lambda ids: torch.full_like(ids, -2), "ids holds -2"),
        ("backend", lambda _: "gpu", "backend is 'gpu'"),
    ],
)
def test_bad_input_after_good(passed, name, change, message):
    arguments = dict(zip(("x", "experts", "weights", "ids"), passed, strict=True), backend="cpu")
    arguments[name] = change(arguments[name])
    with pytest.raises(ValueError, match=message):
        run_experts(**arguments)


def test_a_map_that_has_been_spoilt():
    arguments = sample(3, 2, 64, 32, expert_map=torch.tensor([0, 1]))
    run_experts(*arguments)
    arguments[1].expert_map[0] = 2
    with pytest.raises(ValueError, match="expert_map holds 2"):
        run_experts(*arguments)


def test_a_table_that_has_moved(passed):
    passed[1].down.data = passed[1].down.roll(1, 0)
    assert_matches_reference("cpu", *passed)


def test_a_gradient_that_is_asked_for_later(passed):
    passed[1].down_bias.requires_grad_()
    with pytest.raises(ValueError, match="gradient is required of down_bias"):
        run_experts(*passed, "cpu").sum().backward()


def test_autocast_that_is_turned_on_later(passed):
    expected = run_experts(*passed, "torch")
    with torch.autocast("cpu"):
        assert torch.equal(run_experts(*passed, "torch"), expected)


def negated_lazily(tensor):
    """Give the same values, in a view whose memory holds their negatives."""
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg() and torch.equal(view, tensor)
    return view


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_inputs_that_are_negated_lazily(passed, backend):
    x, experts, weights, ids = passed
    expected = run_experts(*passed, backend)
    assert_close(run_experts(negated_lazily(x), experts, weights, ids, backend), expected)
    assert_close(run_experts(x, experts, negated_lazily(weights), ids, backend), expected)

    logits = torch.randn(5, 8)
    bias = torch.randn(8)
    routed = route(negated_lazily(logits), Routing(2, "sigmoid"), negated_lazily(bias), backend)
    assert all(map(torch.equal, routed, route(logits, Routing(2, "sigmoid"), bias, backend)))


@pytest.mark.parametrize("name", ["down", "gate_up_bias"])
def test_tables_that_are_negated_lazily(passed, name):
    x, experts, *choice = passed
    lazy = replace(experts, **{name: negated_lazily(getattr(experts, name))})
    for backend in ("cpu", "triton"):
        with pytest.raises(ValueError, match=rf"{name} is negated lazily.*resolve_neg\(\)"):
            run_experts(x, lazy, *choice, backend)
    with pytest.raises(ValueError, match=f"{name} is negated lazily"):
        run_experts(x, CachedExperts(lazy, 2, "cpu"), *choice, "torch")
    assert_close(run_experts(x, lazy, *choice, "torch"), run_experts(*passed, "reference"))


def test_the_compiler_resolves_a_lazy_negation(passed):
    x, experts, *choice = passed
    lazy = replace(experts, down=negated_lazily(experts.down))
    torch._dynamo.reset()
    compiled = torch.compile(run_experts, backend="eager", fullgraph=True)
    assert_close(compiled(negated_lazily(x), lazy, *choice, "cpu"), run_experts(*passed, "reference"))
