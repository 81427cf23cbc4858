"""All that planning may know of a layer."""

from dataclasses import dataclass, replace
from typing import Any

from ..ops.block import BlockShape
from ..ops.spec import Activation, Routing, Shape, SharedSlots, Work

SILU = Activation("silu", gated=True, interleaved=False)


@dataclass(frozen=True)
class LayerRecord:
    """A frozen description of one layer. Layers with equal records share a plan."""

    work: Work
    routing: Routing | None  # None if `foreign_router` chooses the experts
    foreign_router: str = ""
    selection_bias: bool = False
    shared: SharedSlots | None = None  # `shape` counts these among its experts and its top_k
    offloaded: bool = False
    block: BlockShape | None = None  # what may be fused round the routed experts

    @classmethod
    def plain(
        cls, shape: Shape, routing: Routing | None = None, selection_bias: bool = False
    ) -> "LayerRecord":
        """Describe SiLU experts with no biases. The routing is a plain softmax unless it is given."""
        routing = routing or Routing(shape.top_k)
        return cls(Work(shape, SILU, distinct=True), routing, selection_bias=selection_bias)

    @property
    def shape(self) -> Shape:
        return self.work.shape

    def with_shape(self, shape: Shape | None = None, **changes: Any) -> "LayerRecord":
        return replace(self, work=replace(self.work, shape=replace(shape or self.shape, **changes)))

    @property
    def logit_count(self) -> int:
        return self.shape.id_count - (self.shared.experts - self.shared.logits if self.shared else 0)
