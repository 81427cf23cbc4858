"""What is asked of the process that builds a model, and what it answers."""

from dataclasses import dataclass
from typing import NamedTuple

from ..plan.memory import Budget
from ..plan.record import LayerRecord

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}  # as vLLM spells them


@dataclass(frozen=True)
class Layer:
    record: LayerRecord | None
    reason: str = ""  # why there is no record
    refused: bool = False  # vLLM cannot run it either
    shared_experts: bool = False
    output_scale: float = 1.0
    rounds_to: str = ""  # the activations, as the checkpoint would have them


class Built(NamedTuple):
    layers: list[Layer]
    budget: Budget | None = None  # with every expert on the card
    context: int = 0  # that the budgets leave room for
    longest_context: int = 0  # that fits with every expert on the card
    offloaded: Budget | None = None  # where it does not fit
    not_offloaded: str = ""  # why offloading cannot help
    text_only: bool = False  # its vision or audio towers could not be built, and are not counted


class Question(NamedTuple):
    name: str  # as the user gave it
    model: str
    device: str
    on_rocm: bool  # any other platform's loader cannot be imported, so `Platform.as_loaded` stands for it
    card_bytes: int
    tp: int
    dp: int
    ep: bool
    dtype: str
    unquantised: bool
    trust_remote_code: bool
    lora: bool
    redundant_experts: int | None  # None without EPLB
    aiter: bool
    max_model_len: int
    host_bytes: int  # free for the experts; 0 if it is not known
    text_only: bool = False
