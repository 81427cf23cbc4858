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
from .op import STATIC, overload_for, run_op, weighing_inputs

GATHERED, DENSE, CONVERTED = "gathered experts", "dense torch form", "op as INC converted it"


class HpuBackend(VendorBackend):
    name = "hpu"

    def describe(self, device: torch.device) -> Chip:
        return this_chip(in_graph())

    def edges(self, work: Work, profile: Chip) -> list[int]:
        gathered = profile.most_gathered(work.shape.experts) // work.shape.top_k
        return sorted({gathered or DECODE_TOKENS, DECODE_TOKENS, ANY_COUNT})

    def candidates(self, work: Work, profile: Chip, tokens: int) -> list[KernelConfig]:
        if work.converted:
            return [KernelConfig(self.name, CONVERTED, activation_quant=work.converted)]
        gathers = profile.gathers(tokens * work.shape.top_k, work.shape.experts)
        if (form := overload_for(work, profile)) is None:
            return [KernelConfig(self.name, GATHERED if gathers else DENSE)]
        rounding = "static" if form in STATIC and work.static_scales else "dynamic" * ("fp8" in form)
        op = KernelConfig(self.name, form, activation_quant=rounding)
        # Only a race may put the gather first. With static shapes, it would copy for other ranks too.
        return [op, KernelConfig(self.name, GATHERED)] if gathers and work.shape.ranks == 1 else [op]

    def prepare(self, experts: Experts, work: Work, profile: Chip, kernel: KernelConfig) -> Run:
        form: str | None = kernel.form
        if (form in STATIC or form in profile.low_bit) and not in_graph():
            form = overload_for(work, profile._replace(graph=False))  # a draft model may never be compiled
        for scales, dtype in [(weight.fp8_scales, weight.data.dtype) for weight in experts.matrices]:
            if scales is not None and dtype != profile.fp8:
                raise Unsupported(
                    f"an Fp8Weight is {dtype}; Gaudi takes {profile.fp8}, so convert it with .to()"
                )
            if (
                scales is not None
                and scales.block
                and scales.block[0] != scales.block[1]
                and form != GATHERED
            ):
                form = DENSE
        if form == GATHERED:
            return functools.partial(
                run_gathered, experts, project=functools.partial(project_gathered, profile)
            )
        if form is None or form == DENSE:
            return functools.partial(run_dense, experts)
        run = functools.partial(run_op, experts, work, profile, form)
        return functools.partial(weighing_inputs, run) if work.weight_on_input else run

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        return functools.partial(fill_slots, functools.partial(route_torch, routing, stable=False), shared)

    def cost(self, kernel: KernelConfig, work: Work) -> str:
        if kernel.form != DENSE:
            return ""
        times = work.shape.id_count / (1 if work.weight_on_input else work.shape.top_k)
        return (
            f"Intel's op cannot express this layer, so every expert runs: {times:.3g} times the needed FLOPs"
        )
