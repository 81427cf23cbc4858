"""ROCm, and any other GPU on request."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from .. import settings
from ..ops.backends.base import Device
from ..ops.backends.triton.cards import PROFILES, Profile
from ..ops.checks import Unsupported
from ..ops.formats.fp8 import FN
from ..ops.spec import Shape
from ..plan.record import LayerRecord, Scheme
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

    def as_loaded(self, shape: Shape, scheme: Scheme, tp: int) -> Shape:
        arch, kernel = self.device.arch, ""
        on_triton_kernels = scheme.producer in ("gpt-oss", "expert_dtype")
        if self.device.family == "nvidia" and shape.up.format.bits:
            kernel = "CUDA kernels"
        elif on_triton_kernels and arch == "gfx950" and tp <= 2:
            kernel = "swizzled MXFP4 kernel"
        elif (scheme.producer, scheme.format, arch) == ("compressed-tensors", "int4", "gfx1100"):
            kernel = "RDNA3 kernel" * scheme.symmetric
        if kernel and not settings.is_forced():
            raise Unsupported(f"vLLM rearranges the weights for its {kernel}; set {settings.BACKEND}=triton")
        if on_triton_kernels and not kernel:
            step = 256 if scheme.producer == "gpt-oss" or arch == "gfx950" else 128
            return replace(
                shape, hidden=-(-shape.hidden // step) * step, width=-(-shape.width // step) * step
            )
        # vLLM leaves ModelOpt's FP8 in the encoding of the checkpoint.
        return (
            replace(shape, fp8_encoding=str(FN))
            if shape.fp8_encoding and scheme.producer == "modelopt"
            else shape
        )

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
