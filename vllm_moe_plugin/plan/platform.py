"""All that is particular to a platform. `runners` has one subclass for each."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from ..ops.backends.base import ANY_COUNT, AnyProfile
from ..ops.backends.plan import Plan
from ..ops.backends.triton import cards
from ..settings import BACKEND, PluginError
from .layer import PreparedLayer, Source
from .record import LayerRecord

LONG_BATCH = 4096


class Platform:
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
    dispatches_itself = False  # inside its experts, so that ours cannot run between the collectives
    reencodes = False  # 4-bit experts as FP8, if it is asked to
    caches_weights = False  # whether a last-level cache would hold a few experts from one call to the next
    needs = ""  # what a user must set for the plugin to act here

    def __init__(self, profile: AnyProfile, device: torch.device) -> None:
        self.profile, self.device = profile, device

    @classmethod
    def is_home(cls, vllm_platform: Any) -> bool:
        raise NotImplementedError

    @classmethod
    def drives(cls, profile: AnyProfile) -> bool:
        raise NotImplementedError

    @classmethod
    def describe(cls, device: torch.device, eager: bool) -> AnyProfile:
        return cards.profile_of(device)

    @property
    def card_bytes(self) -> int:
        """0 where the memory is the CPU's."""
        return self.profile.memory_gib << 30

    def spare_bytes(self) -> int | None:
        """For a trial layer; None if time runs out before memory does."""
        return None

    def choose_backend(self, setting: str) -> str:
        if setting != "auto" and setting not in self.backends:
            choices = " or ".join(sorted(self.backends, key=lambda name: name == "torch"))
            raise PluginError(
                f"{BACKEND} is {setting}, which does not run on {self.profile.name}; use auto, {choices}"
            )
        return self.backends[0] if setting == "auto" else setting

    def source_of(self, weights: Any) -> Any:
        """A layer's weights where this platform keeps them, from where vLLM's loader left them."""
        return weights

    def as_loaded(self, record: LayerRecord, method: str) -> LayerRecord:
        """For `explain`, where the platform's loader cannot be imported: what it makes of a checkpoint.

        `method` is the vLLM class that read it. Raises Unsupported if that loader would keep the layer.
        """
        return record

    def prepare(self, record: LayerRecord, source: Source, plan: Plan) -> PreparedLayer:
        return PreparedLayer(record, source, plan)

    def can_time(self) -> bool:
        return self.device.type != "cpu"

    def trial_sizes(self, first: int, last: int, most_tokens: int = ANY_COUNT) -> list[int]:
        """The token counts that stand for a range."""
        return [max(first, min(last, most_tokens, LONG_BATCH))]

    def may_try_upstream(self, source: Source) -> bool:
        """Whether its kernels can be given random tokens."""
        return True

    def may_time_upstream(self, source: Source) -> bool:
        """Whether its kernels can read the weights as ours do, so that the two can take turns."""
        return True

    def as_upstream_reads(self, source: Source) -> contextlib.AbstractContextManager[None]:
        """Undo for a while whatever the plugin has done to the layer's weights."""
        return contextlib.nullcontext()

    def settle(self, module: Any, source: Source | None, plan: Plan) -> Plan:
        """Once the ranks have agreed: leave the layer's weights as whoever will run it needs them."""
        return plan

    def default_winner(self, record: LayerRecord) -> str:
        """Upstream's kernel, if it is so good that the plugin takes only what it is seen to win."""
        return ""

    def as_served(self, function: Callable[..., Any], whole: bool = True) -> Callable[..., Any]:
        """With `whole`, it is an error if any part of it would run another way."""
        return function

    def trying(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds the guard's trials."""
        return contextlib.nullcontext()

    @property
    def reference_device(self) -> torch.device:
        return self.device
