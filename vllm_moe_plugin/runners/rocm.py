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
from ..ops.formats import FORMATS
from ..ops.formats.aiter import shuffled_name
from ..ops.formats.fp8 import FN
from ..ops.spec import Activation, Shape
from ..plan.record import LayerRecord, Scheme
from .base import Runner


class RocmRunner(Runner):
    backends = ("triton", "torch")
    devices = PROFILES
    surveyed = (
        (
            *(("qwen3-30b-a3b", "bf16"), ("deepseek-v3-tp8", "fp8_block128")),
            *(("qwen3-30b-a3b", format) for format in ("mxfp4", "int4", "Q4_K", "fp8")),
        ),
        (1, 4, 16, 64, 512, 4096),
    )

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

    def under_aiter(self, shape: Shape, activation: Activation) -> Shape:
        format, name = shape.up.format, shuffled_name(shape.up_format)
        if self.device.arch not in ("gfx942", "gfx950") or settings.offloads():
            return shape
        if format.family == "mxfp4" and self.device.arch == "gfx950" and not settings.is_forced():
            raise Unsupported(f"AITER rearranges MXFP4 weights; set {settings.BACKEND}=triton")
        if name in FORMATS and activation.name == "swigluoai":
            raise Unsupported("AITER rearranges this activation's rows; pass --moe-backend triton")
        return replace(shape, up_format=name, down_format=name) if name in FORMATS else shape

    def as_loaded(self, shape: Shape, scheme: Scheme, tp: int) -> Shape:
        if settings.offloads():  # the weights stay as they are loaded
            return replace(shape, fp8_encoding=str(FN)) if shape.fp8_encoding else shape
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
