"""The `hpu` back end: Intel's fused op where it can express the layer, else static-shape torch."""

import functools

import torch

from ...checks import Unsupported
from ...spec import Experts, Routing, SharedSlots, Work
from ..base import ANY_COUNT, DECODE_TOKENS, KernelConfig, Router, Run, VendorBackend
from ..torch.router import fill_slots, route_torch
from ..torch.static import run_dense, run_gathered
from .chip import Chip, in_graph, this_chip
from .gather import project_gathered
from .op import run_op, weighing_inputs
from .overloads import STATIC_FP8, activation_rounding, overload_for

# A kernel's form is one of these, or the name of one of the op's overloads.
GATHERED = "gathered experts"
DENSE = "dense torch form"
CONVERTED = "op as INC converted it"


class HpuBackend(VendorBackend):
    """This back end runs on Gaudi, in code that its graph compiler can see whole."""

    name = "hpu"

    def describe(self, device: torch.device) -> Chip:
        return this_chip(in_graph())

    def edges(self, work: Work, profile: Chip) -> list[int]:
        gathered = profile.most_gathered(work.shape.experts) // work.shape.top_k
        return sorted({gathered or DECODE_TOKENS, DECODE_TOKENS, ANY_COUNT})

    def candidates(self, work: Work, profile: Chip, tokens: int) -> list[KernelConfig]:
        """Offer the op if it can express the layer, and the gather where the batch is small enough."""
        if work.converted:
            return [KernelConfig(self.name, CONVERTED, activation_quant=work.converted)]
        gathers = profile.gathers(tokens * work.shape.top_k, work.shape.experts)
        overload = overload_for(work, profile)
        if overload is None:
            return [KernelConfig(self.name, GATHERED if gathers else DENSE)]
        op = KernelConfig(self.name, overload, activation_quant=activation_rounding(overload, work))
        # Only a race may put the gather first. With static shapes, it would copy for other ranks too.
        if gathers and work.shape.ranks == 1:
            return [op, KernelConfig(self.name, GATHERED)]
        return [op]

    def prepare(self, experts: Experts, work: Work, profile: Chip, kernel: KernelConfig) -> Run:
        """Bind the kernel's form, or the nearest one that is right for these tensors and this mode."""
        _check_fp8_encoding(experts, profile)
        form: str | None = kernel.form
        if form == GATHERED:
            project = functools.partial(project_gathered, profile)
            return functools.partial(run_gathered, experts, project=project)
        needs_a_graph = form in STATIC_FP8 or form in profile.low_bit
        if needs_a_graph and not in_graph():
            form = overload_for(work, profile._replace(graph=False))  # a draft model may never be compiled
        if form is None or form == DENSE or _has_oblong_blocks(experts):
            return functools.partial(run_dense, experts)
        run = functools.partial(run_op, experts, work, profile, form)
        return functools.partial(weighing_inputs, run) if work.weight_on_input else run

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        return functools.partial(fill_slots, functools.partial(route_torch, routing, stable=False), shared)

    def cost(self, kernel: KernelConfig, work: Work) -> str:
        """Warn that the dense form runs every expert on every token."""
        if kernel.form != DENSE:
            return ""
        times = work.shape.id_count / (1 if work.weight_on_input else work.shape.top_k)
        return (
            f"Intel's op cannot express this layer, so every expert runs: {times:.3g} times the needed FLOPs"
        )


def _check_fp8_encoding(experts: Experts, chip: Chip) -> None:
    for weight in experts.matrices:
        dtype = weight.data.dtype
        if weight.fp8_scales is not None and dtype != chip.fp8:
            raise Unsupported(f"an Fp8Weight is {dtype}; Gaudi takes {chip.fp8}, so convert it with .to()")


def _has_oblong_blocks(experts: Experts) -> bool:
    """Tell whether FP8 scales cover blocks that are not square. The op takes one size for both sides."""
    for weight in experts.matrices:
        scales = weight.fp8_scales
        if scales is not None and scales.block and scales.block[0] != scales.block[1]:
            return True
    return False
