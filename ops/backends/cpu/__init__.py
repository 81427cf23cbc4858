"""The `cpu` back end runs C kernels that read the tables in place.

format.h explains the kernels.
"""

import functools

import torch

from ...checks import Unsupported
from ...formats import GgufPair, Weight
from ...spec import Experts, Routing, SharedSlots, Work
from ..base import AnyProfile, Choice, KernelConfig, Project, Router, Run
from ..torch import TorchBackend
from ..torch.router import fill_slots, route_torch
from . import library, step, structs, tables

PIECE_SLOTS = 4096  # bounds the scratch memory


class CpuBackend(TorchBackend):
    """This back end runs the C kernels, and falls back on torch for a table that they cannot read."""

    name = "cpu"

    def prepare(self, experts: Experts, work: Work, profile: AnyProfile, kernel: KernelConfig) -> Run:
        """Bind a layer's experts to the C kernels, and return the function that runs them."""
        _check_usable(experts.matrices[0])
        try:
            layer = tables.layer_of(experts)
        except Unsupported as error:
            library.say_once(f"{error}, so torch decodes those experts, slowly")
            return super().prepare(experts, work, profile, kernel)
        return lambda x, weights, ids: _run(layer, x, weights, ids)

    def prepare_projection(
        self, table: Weight, bias: torch.Tensor | None, dtype: torch.dtype, profile: AnyProfile
    ) -> Project:
        """Return a function that multiplies each token by the matrices that its slots name."""
        _check_usable(table)
        if isinstance(table, GgufPair):
            return self._prepare_pair(table, bias, dtype, profile)
        try:
            layer = tables.projection_of(table, bias)
        except Unsupported:
            return super().prepare_projection(table, bias, dtype, profile)
        return lambda x, rows: _run(layer, x, rows, rows)

    def _prepare_pair(
        self, pair: GgufPair, bias: torch.Tensor | None, dtype: torch.dtype, profile: AnyProfile
    ) -> Project:
        """Project by gate and by up, which differ in type, and join the results in the order of the rows."""
        gate, up = [self.prepare_projection(*half, dtype, profile) for half in tables.halves_of(pair, bias)]
        axis = 2 if pair.alternating else 1
        return lambda x, rows: torch.stack([gate(x, rows), up(x, rows)], axis).flatten(1)

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        return functools.partial(fill_slots, functools.partial(_route, routing), shared)


def _route(routing: Routing, logits: torch.Tensor, bias: torch.Tensor | None) -> Choice:
    """Choose the experts in C for the commonest router, and in torch for the others."""
    is_plain = routing.scoring == "softmax" and routing.top_groups == routing.num_groups and bias is None
    if is_plain and step.takes(logits):
        return step.route_by_softmax(routing, logits)
    return route_torch(routing, logits, bias, stable=True)


def _check_usable(table: Weight) -> None:
    if not table.data.is_cpu:
        raise ValueError(f"the cpu backend got tensors on {table.data.device}; move them, or use 'auto'")
    reason = library.missing()
    if reason:
        raise Unsupported(f"{reason}; use the torch back end")


def _run(layer: tables.BoundLayer, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Call the kernels. A projection gives a row for each slot, and reads no weights."""
    tokens, top_k = ids.shape
    if tokens * top_k > PIECE_SLOTS:
        pieces = [tensor.split(PIECE_SLOTS // top_k) for tensor in (x, weights, ids)]
        return torch.cat([_run(layer, *piece) for piece in zip(*pieces, strict=True)])
    rows = tokens * top_k if layer.is_projection else tokens
    out = x.new_empty(rows, layer.outputs)
    failed = layer.run(structs.batch_of(x, weights, ids, out), library.threads())
    if failed:
        raise MemoryError(f"no memory for {tokens} tokens on the cpu back end; use a smaller batch")
    return out
