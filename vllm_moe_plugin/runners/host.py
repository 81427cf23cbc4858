"""A CPU, under the plugin's own vLLM platform."""

from typing import Any

from .. import settings
from ..ops.backends.base import ANY_COUNT, Device
from ..ops.backends.triton.cards import INTERPRETER, Profile
from .base import Runner

TRIAL_TOKENS = (1, 24, 72)


class HostRunner(Runner):
    backends = ("torch", "triton")
    devices = {"cpu": INTERPRETER}  # noqa: RUF012
    surveyed = (("olmoe", "bf16"), ("olmoe", "mxfp4"), ("olmoe", "Q4_K")), (1, 4, 16)
    patch_groups = ("host", "weights")

    @classmethod
    def is_home(cls, platform: Any) -> bool:
        return settings.host()

    @classmethod
    def drives(cls, device: Device) -> bool:
        return isinstance(device, Profile) and device.interpreted

    @property
    def needs(self) -> str:
        return f"{settings.HOST}=1"

    def trial_sizes(self, first: int, last: int, most_tokens: int = ANY_COUNT) -> list[int]:
        return [tokens for tokens in TRIAL_TOKENS if first <= tokens <= last] or [first]
