"""All that planning may know of a layer."""

from dataclasses import dataclass, replace
from typing import Any

from ..ops.spec import Activation, Routing, Shape, SharedSlots, Work

SILU = Activation("silu", gated=True, interleaved=False)


@dataclass(frozen=True)
class LayerRecord:
    work: Work
    routing: Routing | None  # None if `foreign_router` chooses the experts
    foreign_router: str = ""
    selection_bias: bool = False
    shared: SharedSlots | None = None  # `shape` counts these among its experts and its top_k
    offloaded: bool = False

    @classmethod
    def plain(cls, shape: Shape, routing: Routing, selection_bias: bool = False) -> "LayerRecord":
        return cls(Work(shape, SILU, distinct=True), routing, selection_bias=selection_bias)

    @property
    def shape(self) -> Shape:
        return self.work.shape

    def with_shape(self, shape: Shape | None = None, **changes: Any) -> "LayerRecord":
        return replace(self, work=replace(self.work, shape=replace(shape or self.shape, **changes)))

    @property
    def logit_count(self) -> int:
        return self.shape.id_count - (self.shared.experts - self.shared.logits if self.shared else 0)
