"""What the guard asks of the platform that it runs on. `runners` has one subclass for each."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ..ops.backends.base import ANY_COUNT, Device
from ..ops.backends.prepared import Recipe
from .layer import PreparedLayer, Source
from .record import LayerRecord

LONG_BATCH = 4096


class Platform:
    def __init__(self, device: Device, place: torch.device) -> None:
        self.device, self.place = device, place

    def prepare(self, record: LayerRecord, source: Source, recipe: Recipe) -> PreparedLayer:
        return PreparedLayer(record, source, recipe)

    def trial_sizes(self, first: int, last: int, most_tokens: int = ANY_COUNT) -> list[int]:
        """The token counts that stand for a range."""
        return [max(first, min(last, most_tokens, LONG_BATCH))]

    def has_rival(self, record: LayerRecord, source: Source) -> bool:
        """Whether a range may go to upstream for being faster."""
        return True

    def favourite(self, record: LayerRecord) -> str:
        """Upstream's kernel, if it is so good that the plugin takes only what it is seen to win."""
        return ""

    def as_served(self, function: Callable[..., Any], whole: bool = True) -> Callable[..., Any]:
        """With `whole`, it is an error if any part of it would run another way."""
        return function

    def trying(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds the guard's trials."""
        return contextlib.nullcontext()

    @property
    def reference_place(self) -> torch.device:
        return self.place
