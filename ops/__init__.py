"""The mathematics of an MoE layer. Needs torch, and Triton for the `triton` backend; never vLLM."""

from .formats import Fp4Weight, Fp8Weight, GgufWeight, IntWeight
from .front import route, run_experts
from .offload import CachedExperts
from .spec import Experts, Routing

__all__ = [
    "CachedExperts",
    "Experts",
    "Fp4Weight",
    "Fp8Weight",
    "GgufWeight",
    "IntWeight",
    "Routing",
    "route",
    "run_experts",
]
