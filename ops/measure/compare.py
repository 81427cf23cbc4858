"""Comparison with the reference, row by row, so that one bad token cannot hide in a good batch."""

import torch

from ..backends.torch.router import score
from ..front import route
from ..spec import RENORMALIZING_FLOOR, Routing

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# From a result whose activations were not rounded to FP8's three mantissa bits, on usual weights.
FP8_ACTIVATION_TOLERANCE = 0.1
ROUTING_TOLERANCE = 1e-4


def tolerance(dtype: torch.dtype, fp8_activations: bool = False) -> float:
    return FP8_ACTIVATION_TOLERANCE if fp8_activations else TOLERANCES[dtype]


def spread_rows(tensor: torch.Tensor, count: int = 256) -> torch.Tensor:
    """At most `count` rows, the first and last among them: the reference is too slow for a long batch."""
    if len(tensor) <= count:
        return tensor
    return tensor[torch.linspace(0, len(tensor) - 1, count).long().to(tensor.device)]


def row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(row_errors(actual, expected).max())


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each row's distance from its reference, over the reference's length. NaN counts as infinite."""
    if actual.shape != expected.shape or expected.numel() == 0:
        return torch.tensor([0.0 if actual.shape == expected.shape else torch.inf])
    # Below this, a type's steps stop shrinking. fp16 gets there with vLLM's dummy weights.
    floor = torch.finfo(actual.dtype).smallest_normal * actual.shape[-1] ** 0.5
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=floor)
    return errors.nan_to_num(torch.inf, torch.inf)


def routing_error(
    weights: torch.Tensor,
    ids: torch.Tensor,
    logits: torch.Tensor,
    routing: Routing,
    bias: torch.Tensor | None,
) -> float:
    """`row_error` of the weights laid out by expert, over the tokens whose choice is not a near tie."""
    logits, bias = logits.cpu().float(), None if bias is None else bias.cpu()
    expected = route(logits, routing, bias, backend="reference")

    def by_expert(weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits).scatter_add(1, ids.cpu().long(), weights.cpu().float())

    if ids.shape != expected[1].shape or not ((ids >= 0) & (ids < logits.shape[1])).all():
        return torch.inf
    # A row is a near tie if a rounding error in favour of the experts taken makes them the answer.
    taken = by_expert(torch.ones(ids.shape), ids) > 0
    nudged = route(logits + taken * 1e-5 * (1 + logits.abs()), routing, bias, backend="reference")[1]
    tied = (nudged.sort().values == ids.cpu().sort().values).all(1, keepdim=True)
    shares = score(logits, routing.scoring) * taken
    if routing.renormalize:
        shares = (shares / (shares.sum(1, keepdim=True) + RENORMALIZING_FLOOR)).nan_to_num()
    return row_error(by_expert(weights, ids), torch.where(tied, shares * routing.scale, by_expert(*expected)))
