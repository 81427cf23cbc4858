"""All that is particular to a platform. `runners` has one subclass for each."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Protocol, TypeVar

import torch

from ..ops.backends.base import ANY_COUNT, AnyProfile
from ..ops.backends.plan import Plan
from ..ops.backends.triton import cards
from ..settings import BACKEND, PluginError
from .custody import Custody
from .layer import PreparedLayer, Source
from .record import LayerRecord

LONG_BATCH = 4096
Input = TypeVar("Input")
Returned = TypeVar("Returned")


class VllmPlatform(Protocol):
    """What we read of vLLM's `current_platform`."""

    device_name: str

    def is_rocm(self) -> bool: ...


class Platform:
    """One kind of machine, and the device of it that this process uses."""

    backends: ClassVar[tuple[str, ...]]  # the default first
    profiles: ClassVar[Mapping[str, AnyProfile]]  # that `explain` knows by name
    patch_groups: ClassVar[tuple[str, ...]] = ()
    # Whether the compiler keeps its guards, and traces vLLM's own routers. Then every layer is inlined.
    inlines_everything = False
    # The patches that adopt a model, where it is not yet as it will serve when its loader returns.
    late_adoption: ClassVar[str] = ""
    # What `vllm-moe survey` times: layers and their formats, the likeliest first, and token counts.
    surveyed: ClassVar[tuple[Sequence[tuple[str, str]], Sequence[int]]]
    offloads = True  # whether its kernels can read host memory
    dispatches_itself = False  # whether its own experts do the dispatch, so that ours cannot run inside it
    reencodes = False  # whether it can turn 4-bit experts into FP8, if it is asked to
    caches_weights = False  # whether a last-level cache would hold a few experts from one call to the next
    needs = ""  # what a user must set for the plugin to act here

    def __init__(self, profile: AnyProfile, device: torch.device) -> None:
        self.profile = profile
        self.device = device
        self.reference_device = device  # where the reference that checks a kernel is computed
        self.custody = Custody()

    @classmethod
    def stands_for(cls, vllm_platform: VllmPlatform) -> bool:
        """Whether this is our class for that platform of vLLM's, so that the plugin acts there by default."""
        raise NotImplementedError

    @classmethod
    def drives(cls, profile: AnyProfile) -> bool:
        """Whether the described device is one of this platform's."""
        raise NotImplementedError

    @classmethod
    def describe(cls, device: torch.device, eager: bool) -> AnyProfile:
        return cards.profile_of(device)

    @property
    def card_bytes(self) -> int:
        """The size of the card's memory, or 0 where the memory is the CPU's."""
        return self.profile.memory_gib << 30

    def spare_bytes(self) -> int | None:
        """Return the room for a trial layer, or None if time runs out before memory does."""
        return None

    def choose_backend(self, setting: str) -> str:
        """Name the back end for the user's setting. Raises PluginError if it cannot run here."""
        if setting != "auto" and setting not in self.backends:
            choices = " or ".join(sorted(self.backends, key=lambda name: name == "torch"))
            raise PluginError(
                f"{BACKEND} is {setting}, which does not run on {self.profile.name}; use auto, {choices}"
            )
        return self.backends[0] if setting == "auto" else setting

    def as_loaded(self, record: LayerRecord, method: str) -> LayerRecord:
        """Predict what the platform's loader makes of a layer, for `explain`, which cannot import it.

        `method` is the vLLM class that read it. Raises Unsupported if that loader would keep the layer.
        """
        return record

    def prepare(self, record: LayerRecord, source: Source, plan: Plan) -> PreparedLayer:
        return PreparedLayer(record, source, plan)

    def can_time(self) -> bool:
        return self.device.type != "cpu"

    def trial_sizes(self, first: int, last: int, most_tokens: int = ANY_COUNT) -> list[int]:
        """List the token counts that stand for a range."""
        return [max(first, min(last, most_tokens, LONG_BATCH))]

    def default_winner(self, record: LayerRecord) -> str:
        """Name upstream's kernel, if it is so good that the plugin takes only what it is seen to win."""
        return ""

    def as_served(
        self, function: Callable[[Input], Returned], whole: bool = True
    ) -> Callable[[Input], Returned]:
        """Compile a trial as serving would compile it. With `whole`, a break in the graph is an error."""
        return function

    def trying(self) -> contextlib.AbstractContextManager[object]:
        """Return what must surround the start-up trials."""
        return contextlib.nullcontext()
