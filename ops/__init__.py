"""The mathematics of an MoE layer. Needs torch, and Triton for the `triton` backend; never vLLM."""

from ._experts import run_experts
from ._experts.spec import Experts
from ._formats.fp8 import Fp8Weight
from ._formats.gguf import GgufWeight
from ._routing import route
from ._routing.spec import Routing

__all__ = ["Experts", "Fp8Weight", "GgufWeight", "Routing", "route", "run_experts"]
