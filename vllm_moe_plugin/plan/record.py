"""All that planning may know of a layer."""

from dataclasses import dataclass

from ..ops.spec import Activation, Routing, Shape, SharedSlots, Work


@dataclass(frozen=True)
class LayerRecord:
    shape: Shape
    activation: Activation
    routing: Routing | None  # None if `foreign_router` chooses the experts
    foreign_router: str = ""
    selection_bias: bool = False
    expert_bias: bool = False
    weight_on_input: bool = False
    static_scales: bool = False
    shared: SharedSlots | None = None  # `shape` counts these among its experts and its top_k
    converted: str = ""  # see Work
    offloaded: bool = False

    @property
    def work(self) -> Work:
        options = self.expert_bias, self.weight_on_input, self.static_scales
        return Work(
            self.shape, self.activation, *options, distinct=self.routing is not None, converted=self.converted
        )

    @property
    def logit_count(self) -> int:
        return self.shape.id_count - (self.shared.experts - self.shared.logits if self.shared else 0)


@dataclass(frozen=True)
class Parallelism:
    data: int = 1
    context: int = 1
    sequence: bool = False


@dataclass(frozen=True)
class Scheme:
    """What a checkpoint's config says of its experts."""

    format: str
    producer: str = ""
    activations: str = ""  # what the checkpoint would have them rounded to
    static_scales: bool = False
    group: int = 0  # of integers under one scale; 0 is a whole row
    symmetric: bool = True
