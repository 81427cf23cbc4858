"""Share a layer's weights with vllm-gaudi, which cannot read them once the plugin has rearranged them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ... import settings
from ...ops.backends.base import ANY_COUNT
from ...ops.backends.hpu.chip import Chip
from ...ops.backends.hpu.overloads import is_clamped, overload_for
from ...ops.backends.plan import Plan
from ...ops.checks import Unservable
from ...ops.spec import Experts, Work
from ...plan.custody import Custody
from ...plan.layer import ForeignModule, LoadedWeights, Source
from . import tables
from .inc import IncWeights, is_measuring, op_of


class GaudiCustody(Custody):
    """The custody that brings weights into the form of Intel's op, and back if vllm-gaudi keeps the layer."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def source_of(self, weights: LoadedWeights) -> IncWeights:
        """Find the weights wherever INC has put them, and rearrange them as the op needs."""
        source = IncWeights(weights)
        module = weights.module
        experts = source.experts()
        up = experts.matrices[0]
        if settings.reencodes() and up.format.bits == 4 and not up.data.is_meta:
            if not weights.owned:
                raise Unservable(
                    f"vllm-gaudi holds these experts, so they cannot be re-encoded; unset {settings.REENCODE}"
                )
            tables.reencode(module, experts.matrices, self.chip.fp8_max)
            experts = source.experts()
        if weights.storage.kind == "int" and not tables.kept_fp8(module):
            tables.keep_int_parts(module, experts.matrices)
        if is_clamped(experts.nonlinearity) and not (experts.interleaved or is_measuring(op_of(source))):
            self._interleave(weights, experts)
        return source

    def _interleave(self, weights: LoadedWeights, experts: Experts) -> None:
        """Make gate's and up's rows alternate, if the op can then clamp them. It takes no other order."""
        module = weights.module
        work = Work.of(replace(experts, interleaved=True), 1, module.moe_config.in_dtype)
        if overload_for(work, self.chip) and tables.can_interleave(module, work.shape.up.outputs):
            tables.set_interleaved(module, True)
            weights.activation = work.activation

    def may_try_upstream(self, source: Source) -> bool:
        """Whether INC is not measuring the op, which must then see only real tokens."""
        return not is_measuring(op_of(source))

    def may_time_upstream(self, source: Source) -> bool:
        return not (isinstance(source, IncWeights) and source.module.rows_interleaved)

    @contextlib.contextmanager
    def as_upstream_reads(self, source: Source) -> Iterator[None]:
        with contextlib.ExitStack() as afterwards:
            if isinstance(source, IncWeights) and source.module.rows_interleaved:
                tables.set_interleaved(source.module, False)
                afterwards.callback(tables.set_interleaved, source.module, True)
            yield

    def hand_over(self, module: ForeignModule, source: Source | None, plan: Plan) -> Plan:
        """Free what only vllm-gaudi needed, or give it back the rows in its own order."""
        is_interleaved = getattr(module, "rows_interleaved", False)  # a model's own class has no such field
        if plan.objection is None:
            assert isinstance(source, IncWeights)
            source.empty_the_lists()
            if is_interleaved or tables.kept_fp8(module) or tables.has_int_parts(module):
                tables.refuse_reloads(module)
        elif is_interleaved:  # vllm-gaudi cannot read such rows, so the two cannot share the layer
            tables.set_interleaved(module, False)
            return Plan((replace(plan.objection, last=ANY_COUNT),))
        return plan
