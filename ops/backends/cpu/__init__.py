"""The `cpu` back end: C kernels that read the tables in place. Its router is the `torch` back end's."""

import ctypes
import functools

import torch

from ...checks import Unsupported
from ...formats import Weight
from ...spec import Experts, Work
from ..base import AnyProfile, KernelConfig, Project, Run
from ..torch import TorchBackend
from . import library, structs

PIECE_SLOTS = 4096  # bounds the scratch memory


class CpuBackend(TorchBackend):
    name = "cpu"

    def prepare(self, experts: Experts, work: Work, profile: AnyProfile, kernel: KernelConfig) -> Run:
        if not (table := experts.matrices[0].data).is_cpu:
            raise ValueError(f"the cpu backend got tensors on {table.device}; move them, or use 'auto'")
        if reason := library.missing():
            raise Unsupported(f"{reason}; use the torch back end")
        try:
            layer = structs.layer_of(experts)
        except Unsupported as error:
            library.say_once(f"{error}, so torch decodes those experts, slowly")
            return super().prepare(experts, work, profile, kernel)

        def run(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            if ids.numel() <= PIECE_SLOTS:
                return _run(layer, x, weights, ids)
            pieces = (each.split(PIECE_SLOTS // ids.shape[1]) for each in (x, weights, ids))
            return torch.cat(list(map(functools.partial(_run, layer), *pieces)))

        return run

    def prepare_projection(
        self, table: Weight, bias: torch.Tensor | None, dtype: torch.dtype, profile: AnyProfile
    ) -> Project:
        try:
            layer = structs.projection_of(table, bias)
        except Unsupported:
            return super().prepare_projection(table, bias, dtype, profile)
        return lambda x, rows: _run(layer, x, rows, rows)


def _run(layer: structs.Layer, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape if layer.down.rows else (ids.numel(), layer.up.rows), dtype=torch.float32)
    batch, threads = structs.batch_of(x, weights, ids, out), min(torch.get_num_threads(), library.cores())
    if library.load().run_experts(ctypes.byref(layer), ctypes.byref(batch), threads):
        raise MemoryError(f"no memory for {len(x)} tokens on the cpu back end; use a smaller batch")
    return out.to(x.dtype)
