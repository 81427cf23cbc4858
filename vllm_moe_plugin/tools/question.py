"""What is asked of the process that builds a model, and what it says of a layer."""

from dataclasses import dataclass
from typing import NamedTuple

from ..plan.record import LayerRecord
from .config import Config

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}  # as vLLM spells them


class ServingOptions(NamedTuple):
    """Options that go to vLLM as they are, under its own names. None leaves one to vLLM."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_dtype: str | None = None
    all2all_backend: str | None = None
    speculative_config: dict[str, object] | None = None

    def given(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Question(NamedTuple):
    """A model, and how it would be served."""

    name: str  # as the user gave it
    model: str  # an absolute path, or a name that vLLM looks up
    device: str
    on_rocm: bool  # any other platform's loader cannot be imported, so `Platform.as_loaded` stands for it
    tp: int
    dp: int
    ep: bool
    dtype: str
    unquantised: bool  # whether to drop the checkpoint's quantisation
    trust_remote_code: bool
    lora: bool
    redundant_experts: int | None  # None without EPLB
    aiter: bool
    serving: ServingOptions = ServingOptions()
    card_bytes: int = 0  # 0 if it is not known
    host_bytes: int = 0  # free for the experts; 0 if it is not known
    shares_memory: bool = False  # whether the card's memory is the host's
    text_only: bool = False  # whether to leave out any vision or audio towers
    config: Config | None = None  # in place of the model's own


@dataclass(frozen=True)
class Layer:
    """One MoE layer as the plugin would see it, or why it would not."""

    record: LayerRecord | None
    reason: str = ""  # why there is no record
    refused: bool = False  # vLLM cannot run it either
    shared_experts: bool = False
    output_scale: float = 1.0
    rounds_to: str = ""  # the activations, as the checkpoint would have them
