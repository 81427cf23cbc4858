"""The answer to "does it fit?", as the child process gives it."""

import enum
from typing import NamedTuple

from ...plan.memory import Budget
from ..question import Layer


class FitKind(enum.Enum):
    """An outcome says whether a model fits its card, and how."""

    WHOLE = enum.auto()  # every expert is on the card
    OFFLOADED = enum.auto()
    TOO_LARGE = enum.auto()
    REFUSED = enum.auto()  # serving refuses the share that the settings ask for, though it would fit
    UNSIZED = enum.auto()  # the card's size or the model's is not known


class Offloading(NamedTuple):
    """This says how a model's experts would be split between the card and the host."""

    budget: Budget
    share: float  # of the pooled experts, that the card holds
    setting: float | str  # the value of VLLM_MOE_PLUGIN_RESIDENT that gives this


class Fit(NamedTuple):
    """A fit says whether a model fits its card, with the budgets and the layers behind that answer."""

    outcome: FitKind
    layers: list[Layer]
    budget: Budget | None = None  # with every expert on the card
    context: int = 0  # the tokens that the budgets leave room for
    longest_context: int = 0  # that fits with every expert on the card
    offloading: Offloading | None = None
    obstacle: str = ""  # why the experts cannot be offloaded
    text_only: bool = False  # its vision or audio towers could not be built, and are not counted
    parser_flags: tuple[str, ...] = ()  # for its tool calls and its reasoning

    @property
    def refusal(self) -> str:
        """Return why a layer would stop start-up, or nothing if none would."""
        return next((layer.reason for layer in self.layers if layer.refused), "")

    @property
    def serves(self) -> bool:
        return not self.refusal and self.outcome not in (FitKind.TOO_LARGE, FitKind.REFUSED)
