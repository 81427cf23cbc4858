"""The `hpu` back end: Intel's fused op where it can express the layer, else static-shape torch."""

import functools

import torch

from ...checks import Unsupported
from ...spec import Experts, Routing, Work
from ..base import ANY_COUNT, DECODE_TOKENS, Backend, Kernel, Router, Run
from ..torch.router import route_torch
from ..torch.static import run_dense, run_gathered
from .chip import CHIPS, Chip, chip_name, in_graph
from .op import overload_for, run_op

GATHERED, DENSE = "gathered experts", "dense torch form"


class HpuBackend(Backend):
    name = "hpu"

    def describe(self, place: torch.device) -> Chip:
        name, fp8_max, chunk_size, gather_slots = CHIPS[chip_name()][:4]
        return Chip(name, fp8_max, chunk_size, gather_slots, in_graph())

    def edges(self, work: Work, device: Chip) -> list[int]:
        gathered = device.most_gathered(work.shape.experts) // work.shape.top_k
        return sorted({gathered or DECODE_TOKENS, DECODE_TOKENS, ANY_COUNT})

    def candidates(self, work: Work, device: Chip, tokens: int) -> list[Kernel]:
        if device.gathers(tokens * work.shape.top_k, work.shape.experts):
            return [Kernel(self.name, GATHERED)]
        form = overload_for(work, device.graph) or DENSE
        rounding = "" if "fp8" not in form else "static" if form.endswith("weights") else "dynamic"
        return [Kernel(self.name, form, rounding=rounding)]

    def prepare(self, experts: Experts, work: Work, device: Chip, kernel: Kernel) -> Run:
        form: str | None = kernel.form
        if kernel.rounding == "static" and not in_graph():
            form = overload_for(work, graph=False)  # a draft model may never be compiled
        for weight in experts.matrices:
            scales = weight.fp8_scales
            if scales is not None and weight.data.dtype != device.fp8:
                raise Unsupported(
                    f"an Fp8Weight is {weight.data.dtype}; Gaudi takes {device.fp8}, so convert it with .to()"
                )
            if (
                scales is not None
                and scales.block
                and scales.block[0] != scales.block[1]
                and form != GATHERED
            ):
                form = DENSE
        if form == GATHERED:
            return functools.partial(run_gathered, experts)
        if form is None or form == DENSE:
            return functools.partial(run_dense, experts)
        return functools.partial(run_op, experts, work, device, form)

    def prepare_router(self, routing: Routing) -> Router:
        return functools.partial(route_torch, routing, stable=False)
