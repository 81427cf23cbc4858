import math
from dataclasses import dataclass

from .._checks import MAX_EXPERTS, MAX_TOP_K, check_choice

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")


@dataclass(frozen=True)
class Routing:
    """How logits become `top_k` experts and their weights.

    With groups, experts are chosen from the best `top_groups` of `num_groups` equal, contiguous
    groups. `scale` multiplies the weights after any renormalising.
    """

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_choice("scoring", self.scoring, SCORINGS)
        _check_count("top_k", self.top_k, MAX_TOP_K)
        _check_count("num_groups", self.num_groups, MAX_EXPERTS)
        _check_count("top_groups", self.top_groups, self.num_groups)
        if not math.isfinite(self.scale):
            raise ValueError(f"scale is {self.scale}; use a finite number")


def _check_count(name: str, value: int, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise ValueError(f"{name} is {value!r}; use an integer from 1 to {most}")


def check_expert_count(routing: Routing, experts: int) -> None:
    _check_count("the number of experts", experts, MAX_EXPERTS)
    if experts % routing.num_groups:
        raise ValueError(
            f"num_groups is {routing.num_groups}, which does not divide {experts} experts; use a divisor"
        )
    eligible = experts // routing.num_groups * routing.top_groups
    if routing.top_k > eligible:
        raise ValueError(
            f"top_k is {routing.top_k}, but only {eligible} of {experts} experts can be chosen; "
            "lower top_k or raise top_groups"
        )
