"""A layer on Gaudi: it calls INC's op where INC has converted or is measuring it, and otherwise our plan."""

import functools
from typing import cast

import torch

from ...ops.backends.base import filled
from ...ops.backends.hpu.op import weighing_inputs
from ...ops.backends.hpu.overloads import OP_ACTIVATIONS
from ...ops.backends.hpu.table import routing_table
from ...ops.backends.prepared import run_traced
from ...ops.spec import local_rows
from ...plan.layer import ForeignModule, PreparedLayer
from .inc import IncWeights, is_measuring, is_patched, op_computes, op_of


class GaudiLayer(PreparedLayer):
    """A prepared layer that holds no tensor, and looks INC's op up on each call, in the compiler's sight."""

    skips_padding = False  # vllm-gaudi marks no rows, and the op has no idle id
    on_trial = False

    def bind(self) -> None:
        """Bind nothing, since vllm-gaudi moves the weights after start-up."""

    def _run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None
    ) -> torch.Tensor:
        return filled(out, self._result(x, weights, ids))

    def _result(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        op = op_of(self.source)
        work = self.record.work
        call_op = functools.partial(self._run_incs_op, op)
        if work.weight_on_input:
            call_op = functools.partial(weighing_inputs, call_op)
        is_exact = op_computes(work.activation, work.expert_bias)
        if is_measuring(op):
            if not self.on_trial:  # random tokens would spoil the measurements
                measured = call_op(x, weights, ids)
                if is_exact:
                    return measured
        elif is_patched(op) and is_exact and not cast(IncWeights, self.source).bypasses_op:
            return call_op(x, weights, ids)
        return run_traced(x, self._checked(x), weights, ids, self.plan)

    def _run_incs_op(
        self, op: ForeignModule, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        count = op.experts_max - op.experts_min + 1
        expert_map = cast(IncWeights, self.source).module._expert_map
        local = local_rows(ids, expert_map, count)
        is_distinct = self.record.routing is not None
        table, shares = routing_table(
            local, weights, count, expert_map is not None, is_distinct, op.experts_min
        )
        name = OP_ACTIVATIONS.get(self.record.work.activation.name, "silu")  # the biased overloads take none
        return op(x, table, shares.to(x.dtype), permuted_weights=True, activation=name)
