"""The `torch` back end runs on any device, and has a form of its own for a CPU."""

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
    """This back end runs experts and routers with torch's own operations."""

    name = "torch"

    def prepare(self, experts: Experts, work: Work, profile: AnyProfile, kernel: KernelConfig) -> Run:
        is_on_cpu = self.is_opaque(experts.matrices[0].data.device)
        form = cpu.run_on_cpu if is_on_cpu else run_static
        return functools.partial(form, experts)

    def prepare_projection(
        self, table: Weight, bias: torch.Tensor | None, dtype: torch.dtype, profile: AnyProfile
    ) -> Project:
        """Return a function that multiplies each token by the matrices that its slots name.

        It takes x, [tokens, depth], and `rows`, [tokens, slots], and gives [tokens * slots, outputs]. A slot
        with a negative row gives zeros.
        """

        def project(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
            out = x.new_zeros((*rows.shape, table.shape[1]))
            # Only on a CPU can we read which experts are used.
            used = rows[rows >= 0].unique().tolist() if x.is_cpu else range(table.shape[0])
            for row in used:
                own_bias = None if bias is None else bias[row].to(dtype)
                product = F.linear(x, table.decode(row, dtype), own_bias)
                out = torch.where((rows == row)[:, :, None], product[:, None], out)
            return out.flatten(0, 1)

        return project

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        choose = functools.partial(route_torch, routing, stable=True)
        return functools.partial(fill_slots, choose, shared)

    def is_opaque(self, device: torch.device) -> bool:
        return device.type == "cpu"
