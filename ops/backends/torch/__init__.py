"""The `torch` back end: any device, with a form of its own for the CPU."""

import functools

import torch
import torch.nn.functional as F

from ...formats import Weight
from ...spec import Experts, Routing, SharedSlots, Work
from ..base import AnyProfile, Backend, KernelConfig, Project, Router, Run
from . import cpu
from .router import fill_slots, route_torch
from .static import run_static


class TorchBackend(Backend):
    name = "torch"

    def prepare(self, experts: Experts, work: Work, profile: AnyProfile, kernel: KernelConfig) -> Run:
        on_cpu = self.is_opaque(experts.matrices[0].data.device)
        return functools.partial(cpu.run_on_cpu if on_cpu else run_static, experts)

    def prepare_projection(
        self, table: Weight, bias: torch.Tensor | None, dtype: torch.dtype, profile: AnyProfile
    ) -> Project:
        def project(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
            out = x.new_zeros((*rows.shape, table.shape[1]))
            for row in rows[rows >= 0].unique().tolist() if x.is_cpu else range(table.shape[0]):
                product = F.linear(x, table.decode(row, dtype), None if bias is None else bias[row].to(dtype))
                out = torch.where((rows == row)[:, :, None], product[:, None], out)
            return out.flatten(0, 1)

        return project

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        return functools.partial(fill_slots, functools.partial(route_torch, routing, stable=True), shared)

    def is_opaque(self, device: torch.device) -> bool:
        return device.type == "cpu"
