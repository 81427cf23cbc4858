"""Which of vLLM's features each mode of serving a layer allows."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from .layer import ALL_GATHER, Options

ON_THE_CPU = "its weights are offloaded to the CPU"


class Mode(enum.Flag):
    """A mode in which the plugin serves a layer."""

    NONE = 0
    FAST_PATH = enum.auto()
    DISPATCHED = enum.auto()  # between vLLM's dispatch and its combine
    OWNED = enum.auto()  # with no vLLM fallback
    OFFLOADED = enum.auto()


class Feature(NamedTuple):
    """One of vLLM's features. `value` is false where it is off, and otherwise fills in `reason`."""

    value: Callable[[Options], object]
    reason: str
    allows: Mode = Mode.NONE
    way_out: str = "use another model"


FEATURES = {
    "DP": Feature(
        lambda options: options.dp_size > 1 and options.dp_size,
        "dp_size is {}",
        Mode.DISPATCHED | Mode.OWNED,
        "use tensor or expert parallelism",
    ),
    "split sequences": Feature(
        lambda options: options.splits_sequences,
        "sequence or context parallelism is on",
        Mode.DISPATCHED | Mode.OWNED,
        "drop it",
    ),
    "another all-to-all": Feature(
        lambda options: options.other_all2all,
        "--all2all-backend is {}, whose layout the plugin does not take",
        way_out=f"use {ALL_GATHER}",
    ),
    "another dispatch": Feature(
        lambda options: options.dispatches and options.dispatch_flag, "{} is on", ~Mode.DISPATCHED, "drop it"
    ),
    "fused shared experts": Feature(
        lambda options: options.fuses_shared_experts,
        "shared experts are fused into the routed table, and tokens move between ranks",
        ~Mode.DISPATCHED,
    ),
    "monolithic kernel": Feature(
        lambda options: options.monolithic, "vLLM's kernel routes and dispatches by itself", ~Mode.DISPATCHED
    ),
    "LoRA": Feature(
        lambda options: options.lora, "LoRA is on", ~Mode.OFFLOADED, "merge the adapter into the model"
    ),
    "fully sharded LoRA": Feature(
        lambda options: options.fully_sharded_loras, "--fully-sharded-loras is on", way_out="drop it"
    ),
    "EPLB": Feature(lambda options: options.eplb, "EPLB is on", ~Mode.OFFLOADED, "drop --enable-eplb"),
    "batch invariance": Feature(
        lambda options: options.batch_invariant, "VLLM_BATCH_INVARIANT is set", way_out="unset it"
    ),
    "a named vLLM kernel": Feature(
        lambda options: options.moe_backend != "auto" and options.moe_backend,
        "--moe-backend is {}",
        Mode.FAST_PATH | Mode.DISPATCHED,
        "drop one",
    ),
    "vLLM's offloading": Feature(
        lambda options: options.cpu_offload_gb, "--cpu-offload-gb is {}", ~Mode.OFFLOADED, "drop one"
    ),
    "vLLM's prefetching": Feature(
        lambda options: options.offload_group_size, "--offload-group-size is {}", ~Mode.OFFLOADED, "drop one"
    ),
    "tables on the CPU": Feature(lambda options: options.on_the_cpu, ON_THE_CPU),
    "emulated activations": Feature(
        lambda options: options.emulates_activations, "the model emulates quantised activations"
    ),
    "deferred sum": Feature(lambda options: options.defers_sum, "the model sums the experts itself"),
    "reducing kernel": Feature(lambda options: options.reduces, "vLLM's kernel also reduces across ranks"),
}


def obstacle(mode: Mode, options: Options) -> Feature | None:
    """Return the first feature that rules this mode out, with its value filled in."""
    for feature in FEATURES.values():
        value = feature.value(options)
        if value and mode not in feature.allows:
            return feature._replace(reason=feature.reason.format(value))
    return None


def mode_of(options: Options, platform_dispatches_itself: bool) -> Mode:
    """Return how such a layer would be called. Where the platform dispatches, only the fast path is left."""
    return Mode.DISPATCHED if options.dispatches and not platform_dispatches_itself else Mode.FAST_PATH
