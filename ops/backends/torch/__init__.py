"""The `torch` back end: any device, with a form of its own for the CPU."""

import functools

import torch

from ...spec import Experts, Routing, SharedSlots, Work
from ..base import AnyProfile, Backend, KernelConfig, Router, Run
from . import cpu
from .router import fill_slots, route_torch
from .static import run_static


class TorchBackend(Backend):
    name = "torch"

    def prepare(self, experts: Experts, work: Work, profile: AnyProfile, kernel: KernelConfig) -> Run:
        on_cpu = self.is_opaque(experts.matrices[0].data.device)
        return functools.partial(cpu.run_on_cpu if on_cpu else run_static, experts)

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        return functools.partial(fill_slots, functools.partial(route_torch, routing, stable=True), shared)

    def is_opaque(self, device: torch.device) -> bool:
        return device.type == "cpu"
