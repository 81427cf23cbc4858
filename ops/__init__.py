"""The mathematics of an MoE layer. Needs torch, and Triton for the `triton` backend; never vLLM."""

from .formats import Fp8Weight, GgufWeight
from .front import route, run_experts
from .spec import Experts, Routing

__all__ = ["Experts", "Fp8Weight", "GgufWeight", "Routing", "route", "run_experts"]
