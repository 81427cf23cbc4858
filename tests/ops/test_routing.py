import random

import pytest
import torch

from tests.samples import ROUTINGS
from vllm_moe_plugin.ops import Routing, route

each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


def assert_routes_as_reference(backend, logits, routing, bias=None):
    weights, ids = route(logits, routing, bias, backend)
    expected_weights, expected_ids = route(logits, routing, bias, "reference")
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=0)


@each_backend
@pytest.mark.parametrize("seed", range(30))
def test_random_routings(backend, seed):
    pick = random.Random(seed)
    groups, size = pick.choice([1, 1, 2, 3, 8, 20]), pick.choice([1, 2, 5, 13, 32])
    top_groups = pick.randint(1, groups)
    top_k, scoring = pick.randint(1, min(32, top_groups * size)), ("softmax", "sigmoid", "sqrtsoftplus")
    routing = Routing(top_k, scoring[seed % 3], seed % 4 > 0, groups, top_groups, pick.choice([1, 2.5]))
    logits = 2 * torch.randn(pick.choice([1, 7, 130]), groups * size)
    logits = logits.to(pick.choice([torch.float32, torch.bfloat16, torch.float16]))
    assert_routes_as_reference(backend, logits, routing, torch.randn(groups * size) / 8 if seed % 2 else None)


@each_backend
def test_the_largest_sizes_with_leading_dimensions_and_strides(backend):
    logits = torch.randn(1024, 2, 3).permute(1, 2, 0)
    assert_routes_as_reference(backend, logits, Routing(32, "sigmoid"), torch.randn(2048)[::2])


@each_backend
def test_no_tokens(backend):
    assert [each.shape for each in route(torch.empty(0, 8), Routing(2), backend=backend)] == [(0, 2)] * 2


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
def test_a_worked_example_of_groups_and_bias(backend):
    logits = torch.tensor([[0.9, 0.1, 0.6, 0.5]]).logit()
    routing = Routing(2, "sigmoid", False, 2, 1, 2.0)
    assert route(logits, routing, None, backend)[1].tolist() == [[0, 1]]  # by the best score
    weights, ids = route(logits, routing, torch.tensor([0, 0, 0, 0.2]), backend)
    assert ids.tolist() == [[3, 2]]  # by the best two, biased
    torch.testing.assert_close(weights, torch.tensor([[1.0, 1.2]]))


@each_backend
@pytest.mark.parametrize("routing", [Routing(8), *ROUTINGS[2:]])
@pytest.mark.parametrize("biased", [False, True])
def test_padding_rows_give_distinct_ids_and_spare_the_others(backend, routing, biased):
    """It fails if NaN padding rows give repeated or impossible ids."""
    logits, bias = torch.randn(9, 128), torch.randn(128) if biased else None
    clean = route(logits[:4], routing, bias, backend)
    logits[4:8] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1.0])[:, None]
    logits[8, ::3] = torch.nan
    weights, ids = route(logits, routing, bias, backend)
    assert all(len(set(row)) == routing.top_k and set(row) <= set(range(128)) for row in ids.tolist())
    assert weights.isfinite().all()
    assert torch.equal(weights[:4], clean[0]) and torch.equal(ids[:4], clean[1])


@each_backend
def test_very_negative_logits_keep_their_softplus(backend):
    assert_routes_as_reference(backend, torch.randn(4, 8) * 3 - 20, Routing(3, "sqrtsoftplus"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Routing(33), "top_k is 33.* 1 to 32"),
        (lambda: Routing(0), "top_k is 0"),
        (lambda: Routing(2, "tanh"), "'tanh'.*softmax"),
        (lambda: Routing(2, num_groups=2, top_groups=3), "top_groups is 3.* 1 to 2"),
        (lambda: Routing(2, scale=float("nan")), "scale is nan"),
        (lambda: route(torch.zeros(1, 1025), Routing(2)), "1025.* 1 to 1024"),
        (lambda: route(torch.zeros(1, 8), Routing(2, num_groups=3)), "3, which does not divide 8"),
        (lambda: route(torch.zeros(1, 8), Routing(3, num_groups=4)), "top_k is 3, but only 2 of 8"),
        (lambda: route(torch.zeros(1, 8).long(), Routing(2)), "int64.*bfloat16"),
        (lambda: route(torch.zeros(1, 8), Routing(2), torch.zeros(7)), r"\[7\]; expected \[8\]"),
        (lambda: route(torch.zeros(1, 8), Routing(2), torch.zeros(8, device="meta")), "bias is on meta"),
        (lambda: route(torch.zeros(1, 8), Routing(2), backend="cuda"), "'cuda'.*triton"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
