"""ROCm, and any other GPU on request."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from .. import settings
from ..ops.backends.base import AnyProfile
from ..ops.backends.triton.cards import PROFILES, Profile
from ..ops.checks import Unsupported
from ..plan.platform import Platform, VllmPlatform
from ..plan.record import LayerRecord


class Rocm(Platform):
    """A GPU that Triton compiles for."""

    backends = ("triton", "torch")
    profiles = PROFILES
    caches_weights = True
    surveyed = (
        (
            ("qwen3.5-35b-a3b", "int4"),
            ("deepseek-v3-tp8", "fp8_block128"),
            ("qwen3.5-35b-a3b", "bf16"),
            ("qwen3-30b-a3b", "mxfp4"),
            ("qwen3-30b-a3b", "Q4_K"),
            ("qwen3-30b-a3b", "fp8"),
        ),
        (1, 4, 16, 64, 512, 4096),
    )

    def __init__(self, profile: Profile, device: torch.device) -> None:
        super().__init__(profile, device)
        self.needs = "--plugins moe" if profile.family == "nvidia" else ""

    @classmethod
    def stands_for(cls, vllm_platform: VllmPlatform) -> bool:
        return vllm_platform.is_rocm()

    @classmethod
    def drives(cls, profile: AnyProfile) -> bool:
        return isinstance(profile, Profile) and not profile.interpreted

    def default_winner(self, record: LayerRecord) -> str:
        return "AITER" if record.shape.up.format.shuffled else ""

    def as_loaded(self, record: LayerRecord, method: str) -> LayerRecord:
        rearranged = record.shape.up.format.bits and not (settings.is_forced() or settings.offloads())
        if self.profile.family == "nvidia" and rearranged:
            raise Unsupported(
                f"vLLM rearranges the weights for its CUDA kernels; set {settings.BACKEND}=triton"
            )
        return record

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Free what the trials leave allocated, which vLLM would count as the model's weights."""
        try:
            yield
        finally:
            if self.device.type == "cuda":
                gc.collect()
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()

    def spare_bytes(self) -> int | None:
        return torch.cuda.mem_get_info()[0] // 2 if self.device.type == "cuda" else None
