"""ROCm, and any other GPU on request."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch

from ..ops.backends.base import Device
from ..ops.backends.triton.cards import PROFILES, Profile
from ..plan.record import LayerRecord
from .base import Runner


class RocmRunner(Runner):
    backends = ("triton", "torch")
    devices = PROFILES

    @classmethod
    def is_home(cls, platform: Any) -> bool:
        return platform.is_rocm()

    @classmethod
    def drives(cls, device: Device) -> bool:
        return isinstance(device, Profile) and not device.interpreted

    @property
    def needs(self) -> str:
        return "--plugins moe" if self.device.family == "nvidia" else ""

    def favourite(self, record: LayerRecord) -> str:
        return "AITER" if record.shape.up.format.shuffled else ""

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """What a trial leaves allocated would be counted as the model's weights."""
        try:
            yield
        finally:
            if self.place.type == "cuda":
                gc.collect()
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()

    def spare_bytes(self) -> int | None:
        return torch.cuda.mem_get_info()[0] // 2 if self.place.type == "cuda" else None
