"""Comparison with the reference, row by row, so that one bad token cannot hide in a good batch."""

import torch

from ..backends.torch.router import score
from ..front import route
from ..spec import RENORMALIZING_FLOOR, Routing

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# How far rounding the activations to FP8's three mantissa bits may move a result, on usual weights.
FP8_ACTIVATION_TOLERANCE = 0.1
ROUTING_TOLERANCE = 1e-4


def tolerance(dtype: torch.dtype, fp8_activations: bool = False) -> float:
    """Return the largest `row_error` that a right result may have."""
    return FP8_ACTIVATION_TOLERANCE if fp8_activations else TOLERANCES[dtype]


def spread_rows(tensor: torch.Tensor, count: int = 256) -> torch.Tensor:
    """Pick at most `count` evenly spaced rows, since the reference is too slow for a long batch.

    The first and the last are among them.
    """
    if len(tensor) <= count:
        return tensor
    return tensor[torch.linspace(0, len(tensor) - 1, count).long().to(tensor.device)]


def row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the worst of `row_errors`."""
    return float(row_errors(actual, expected).max())


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return each row's distance from its reference, over the reference's length. NaN counts as infinite."""
    if actual.shape != expected.shape:
        return torch.tensor([torch.inf])
    if expected.numel() == 0:
        return torch.tensor([0.0])
    # Below this length, a dtype's steps stop shrinking. fp16 gets there with vLLM's dummy weights.
    floor = torch.finfo(actual.dtype).smallest_normal * actual.shape[-1] ** 0.5
    actual = actual.detach().cpu().double()
    expected = expected.detach().cpu().double()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=floor)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def routing_error(
    weights: torch.Tensor,
    ids: torch.Tensor,
    logits: torch.Tensor,
    routing: Routing,
    bias: torch.Tensor | None,
) -> float:
    """Return the `row_error` of a router's weights, laid out by expert, against the reference router's.

    Where a token's choice is a near tie, either choice is right, and only its weights are judged.
    """
    logits = logits.cpu().float()
    bias = None if bias is None else bias.cpu()
    expected_weights, expected_ids = route(logits, routing, bias, backend="reference")

    def by_expert(weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits).scatter_add(1, ids.cpu().long(), weights.cpu().float())

    in_range = (ids >= 0) & (ids < logits.shape[1])
    if ids.shape != expected_ids.shape or not in_range.all():
        return torch.inf
    # A choice is acceptable if a rounding error in favour of the experts taken makes them the answer.
    taken = by_expert(torch.ones(ids.shape), ids) > 0
    nudged_logits = logits + taken * 1e-5 * (1 + logits.abs())
    _, nudged_ids = route(nudged_logits, routing, bias, backend="reference")
    acceptable = (nudged_ids.sort().values == ids.cpu().sort().values).all(1, keepdim=True)
    shares = score(logits, routing.scoring) * taken
    if routing.renormalize:
        shares = (shares / (shares.sum(1, keepdim=True) + RENORMALIZING_FLOOR)).nan_to_num()
    expected = torch.where(acceptable, shares * routing.scale, by_expert(expected_weights, expected_ids))
    return row_error(by_expert(weights, ids), expected)
