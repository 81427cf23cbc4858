from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from ..ops.backends.base import Device
from ..ops.backends.triton import cards
from ..ops.spec import Activation, Shape
from ..plan.platform import Platform
from ..plan.record import Scheme
from ..settings import BACKEND, PluginError


class Runner(Platform):
    backends: ClassVar[tuple[str, ...]]  # the default first
    devices: ClassVar[Mapping[str, Device]]  # that `explain` knows by name
    patch_groups: ClassVar[tuple[str, ...]] = ()
    # Whether the compiler keeps its guards, and traces vLLM's own routers. Then every layer is inlined.
    inlines_everything = False
    # The patches that adopt a model, where it is not yet as it will serve when its loader returns.
    late_adoption: ClassVar[str] = ""
    # What `vllm-moe survey` times: layers and their formats, the likeliest first, and token counts.
    surveyed: ClassVar[tuple[Sequence[tuple[str, str]], Sequence[int]]]
    offloads = True  # whether its kernels can read host memory

    @classmethod
    def is_home(cls, platform: Any) -> bool:
        raise NotImplementedError

    @classmethod
    def drives(cls, device: Device) -> bool:
        raise NotImplementedError

    @classmethod
    def describe(cls, place: torch.device, eager: bool) -> Device:
        return cards.profile_of(place)

    @classmethod
    def before_patching(cls) -> None:
        pass

    @property
    def needs(self) -> str:
        """What a user must set for the plugin to act here."""
        return ""

    @property
    def card_bytes(self) -> int:
        """0 where the memory is the CPU's."""
        return self.device.memory_gib << 30

    def under_aiter(self, shape: Shape, activation: Activation) -> Shape:
        """What VLLM_ROCM_USE_AITER=1 makes of a loaded layer. Raises Unsupported if AITER would keep it."""
        return shape

    def choose_backend(self, setting: str) -> str:
        if setting != "auto" and setting not in self.backends:
            choices = " or ".join(sorted(self.backends, key=lambda name: name == "torch"))
            raise PluginError(
                f"{BACKEND} is {setting}, which does not run on {self.device.name}; use auto, {choices}"
            )
        return self.backends[0] if setting == "auto" else setting

    def can_time(self) -> bool:
        return self.place.type != "cpu"

    def reach(self, weights: Any) -> Any:
        """A layer's weights where this platform keeps them, from where vLLM's loader left them."""
        return weights

    def as_loaded(self, shape: Shape, scheme: Scheme, tp: int) -> Shape:
        """What the platform's loader makes of a checkpoint. Raises Unsupported if it would keep the layer."""
        return shape

    def spare_bytes(self) -> int | None:
        """For a trial layer; None if time runs out before memory does."""
        return None
