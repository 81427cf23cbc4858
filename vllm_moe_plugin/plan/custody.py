"""How the plugin shares a layer's weights with upstream, which may hold or read them in another form."""

import contextlib

from ..ops.backends.plan import Plan
from .layer import ForeignModule, LoadedWeights, Source


class Custody:
    """The usual case: both read the weights where vLLM's loader left them, and nothing changes them.

    Gaudi has a subclass, because there a quantiser moves the weights and the plugin may rearrange them.
    """

    def source_of(self, weights: LoadedWeights) -> Source:
        """Find a layer's weights where this platform keeps them."""
        return weights

    def may_try_upstream(self, source: Source) -> bool:
        """Whether upstream's kernels can be given random tokens."""
        return True

    def may_time_upstream(self, source: Source) -> bool:
        """Whether upstream's kernels can read the weights as ours do, so that the two can take turns."""
        return True

    def as_upstream_reads(self, source: Source) -> contextlib.AbstractContextManager[None]:
        """Undo for a while whatever the plugin has done to the layer's weights."""
        return contextlib.nullcontext()

    def hand_over(self, module: ForeignModule, source: Source | None, plan: Plan) -> Plan:
        """Leave the weights as whoever runs the agreed plan needs them. Returns the plan that then holds."""
        return plan
