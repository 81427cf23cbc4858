"""Gaudi's `Platform`."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

import torch

from ... import settings
from ...ops.backends.base import ANY_COUNT, AnyProfile
from ...ops.backends.hpu.chip import CHIPS, Chip, is_lazy, this_chip
from ...ops.backends.plan import Plan
from ...ops.checks import Unservable, Unsupported
from ...plan.layer import PreparedLayer, Source
from ...plan.platform import Input, Platform, Returned, VllmPlatform
from ...plan.record import LayerRecord
from .custody import GaudiCustody
from .inc import op_of
from .layer import GaudiLayer

NATIVE_INT4 = "VLLM_WNA16_NATIVE_INT4_MOE"  # vllm-gaudi's own switch, from 0.33
INTEGERS_STAY = (
    f"vllm-gaudi repacks integer experts; for Intel's int4 op, set {settings.BACKEND}=hpu, or {NATIVE_INT4}=1"
)
# By the method that vLLM gives them elsewhere.
NOT_LOADED = {
    "GGUFMoEMethod": "GGUF",
    **dict.fromkeys(("QuarkW8A8Fp8MoEMethod", "QuarkW8A8Int8MoEMethod"), "Quark"),
    **dict.fromkeys(("QuarkW4A16Int4MoEMethod", "QuarkOCP_MX_MoEMethod"), "Quark"),
}


class Gaudi(Platform):
    """A Gaudi 2 or 3 under vllm-gaudi."""

    backends = ("hpu", "torch")
    profiles = CHIPS
    surveyed = (
        (("qwen3-30b-a3b", "bf16"), ("deepseek-v3-tp8", "fp8"), ("olmoe", "bf16")),
        (1, 16, 64, 512, 4096),
    )
    inlines_everything = True
    dispatches_itself = True
    reencodes = True
    offloads = False
    late_adoption = "gaudi"

    def __init__(self, profile: Chip, device: torch.device) -> None:
        super().__init__(profile, device)
        self.reference_device = torch.device("cpu")  # Gaudi would compile a graph for each of its shapes
        self.custody = GaudiCustody(profile)
        self._on_trial = False

    @classmethod
    def stands_for(cls, vllm_platform: VllmPlatform) -> bool:
        return vllm_platform.device_name == "hpu"

    @classmethod
    def drives(cls, profile: AnyProfile) -> bool:
        return isinstance(profile, Chip)

    @classmethod
    def describe(cls, device: torch.device, eager: bool) -> Chip:
        return this_chip(graph=is_lazy() or not eager)

    def prepare(self, record: LayerRecord, source: Source, plan: Plan) -> PreparedLayer:
        """Bind the layer, with the chunks that the user has set through VLLM_MOE_CHUNK, if any."""
        op = op_of(source)
        if op is not None and getattr(op, "chunk_size_list", None):
            edges = [*op.token_boundary_list[:-1], ANY_COUNT]
            chunks = tuple(zip(edges, op.chunk_size_list, strict=True))
            plan = plan.for_serving(record.work, plan.profile._replace(chunks=chunks))
        layer = GaudiLayer(record, source, plan)
        layer.on_trial = self._on_trial
        return layer

    def as_served(
        self, function: Callable[[Input], Returned], whole: bool = True
    ) -> Callable[[Input], Returned]:
        """Compile the trial, because the compiled op is another implementation, and the one that serves."""
        if is_lazy() or not self.profile.graph:
            return function
        utilities = sys.modules.get("vllm_gaudi.utils")
        if utilities is None:
            return torch.compile(function, backend="hpu_backend", dynamic=False, fullgraph=whole)
        options = utilities.HPUCompileConfig().get_compile_args()
        return torch.compile(function, **options | {"fullgraph": whole})

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Lift Dynamo's limit on graphs of one function, past which it would run the trials eagerly."""
        self._on_trial = True
        try:
            with torch._dynamo.config.patch(recompile_limit=1 << 12, accumulated_recompile_limit=1 << 12):
                yield
        finally:
            self._on_trial = False

    def trial_sizes(self, first: int, last: int, most_tokens: int = ANY_COUNT) -> list[int]:
        return super().trial_sizes(first, last, most_tokens if self.device.type == "hpu" else first + 7)

    def can_time(self) -> bool:
        return super().can_time() and not is_lazy()  # lazy mode skips unused results

    def as_loaded(self, record: LayerRecord, method: str) -> LayerRecord:
        """Predict vllm-gaudi's loader, which widens MXFP4 and gives FP8 a scale for each row."""
        if method in NOT_LOADED:
            raise Unservable(f"vllm-gaudi does not load {NOT_LOADED[method]} experts")
        format = record.shape.up.format
        dtype = record.shape.dtype
        if method == "CompressedTensorsWNA16MoEMethod" and not settings.takes_weights():
            raise Unsupported(INTEGERS_STAY)
        if method == "GptOssMxfp4MoEMethod" and os.environ.get("HPU_MXFP4_NATIVE") != "1":
            return record.with_shape(up_format=dtype, down_format=dtype)
        forced = os.environ.get("VLLM_HPU_FORCE_CHANNEL_FP8", "1").lower() in ("1", "true")
        is_rescaled = format.is_fp8 and forced and "QUANT_CONFIG" not in os.environ
        is_reencoded = format.bits == 4 and settings.reencodes()
        if is_rescaled or is_reencoded:
            return record.with_shape(up_format="fp8", down_format="fp8", fp8_encoding=str(self.profile.fp8))
        return record

    @property
    def card_bytes(self) -> int:
        return {"gaudi2": 96 << 30, "gaudi3": 128 << 30}.get(self.profile.name, 0)

    def spare_bytes(self) -> int | None:
        return 8 << 30 if self.device.type == "hpu" else None
