"""Which of vLLM's features each way of serving a layer allows."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import get_current_vllm_config

RUNNERS = ("MoERunner", "TransformersMoERunner")
# These subclasses change only how checkpoints load.
EXPERT_CLASSES = ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts")
ALL_GATHER = "allgather_reducescatter"
ON_THE_CPU = "its weights are offloaded to the CPU"


class Way(enum.Flag):
    NONE = 0
    FAST_PATH = enum.auto()
    DISPATCHED = enum.auto()  # between vLLM's dispatch and its combine
    OWNED = enum.auto()  # with no vLLM fallback
    OFFLOADED = enum.auto()


Probe = Callable[[Any], object]


class Feature(NamedTuple):
    """Each probe gives the feature's value, or something false. They look at it as early as it shows."""

    reason: str
    allows: Way = Way.NONE
    way_out: str = "use another model"
    engine: Probe | None = None  # of vLLM's config, before any worker starts
    experts: Probe | None = None  # of a layer, before its method is chosen
    runner: Probe | None = None


def _several(ranks: int) -> int:
    return ranks if ranks > 1 else 0


def _unlisted(module: Any, names: tuple[str, ...]) -> str:
    return "" if type(module).__name__ in names else type(module).__name__


def splits_sequences(layer: Any) -> bool:
    return layer.moe_config.is_sequence_parallel or layer.moe_config.pcp_size > 1


def dispatches(layer: Any) -> bool:
    return layer.moe_config.dp_size > 1 or splits_sequences(layer)


def sums_its_block(runner: Any) -> bool:
    """Whether nothing of vLLM's comes between the block's parts, so that the plugin can run them all."""
    transforms = runner.routed_input_transform is not None or runner.routed_output_transform is not None
    plain = type(runner).__name__ == "MoERunner" and not runner.moe_config.is_lora_enabled
    return plain and not (transforms or dispatches(runner))


def _other_all2all(layer: Any) -> str:
    parallel = layer.moe_config.moe_parallel_config
    return (
        parallel.all2all_backend
        if parallel.use_all2all_kernels and parallel.all2all_backend != ALL_GATHER
        else ""
    )


def _option(part: str, *names: str) -> str:
    """The flag of the first of these that is set."""
    config = getattr(get_current_vllm_config(), part)
    return next((f"--{name.replace('_', '-')}" for name in names if getattr(config, name, False)), "")


FEATURES = (
    Feature(
        "dp_size is {}",
        Way.DISPATCHED | Way.OWNED,
        "use tensor or expert parallelism",
        engine=lambda config: _several(config.parallel_config.data_parallel_size),
        experts=lambda layer: _several(layer.moe_config.dp_size),
    ),
    Feature(
        "sequence or context parallelism is on",
        Way.DISPATCHED | Way.OWNED,
        "drop it",
        experts=splits_sequences,
    ),
    Feature(
        "--all2all-backend is {}, whose layout the plugin does not take",
        way_out=f"use {ALL_GATHER}",
        experts=_other_all2all,
    ),
    Feature(
        "{} is on",
        ~Way.DISPATCHED,
        experts=lambda layer: (
            dispatches(layer) and _option("parallel_config", "enable_dbo", "enable_elastic_ep")
        ),
    ),
    Feature(
        "shared experts are fused into the routed table, and tokens move between ranks",
        ~Way.DISPATCHED,
        runner=lambda runner: runner._fse_fuse_gate or runner.expert_map_manager.num_fused_shared_experts,
    ),
    Feature(
        "vLLM's kernel routes and dispatches by itself",
        ~Way.DISPATCHED,
        runner=lambda runner: runner.is_monolithic,
    ),
    Feature("the model has its own runner, {}", runner=lambda runner: _unlisted(runner, RUNNERS)),
    Feature("the model has its own experts, {}", experts=lambda layer: _unlisted(layer, EXPERT_CLASSES)),
    Feature(
        "LoRA is on",
        ~Way.OFFLOADED,
        "merge the adapter into the model",
        engine=lambda config: config.lora_config,
        experts=lambda layer: layer.moe_config.is_lora_enabled,
    ),
    Feature(
        "{} is on",
        way_out="drop it",
        experts=lambda layer: (
            layer.moe_config.is_lora_enabled and _option("lora_config", "fully_sharded_loras")
        ),
    ),
    Feature(
        "EPLB is on",
        ~Way.OFFLOADED,
        "drop --enable-eplb",
        experts=lambda layer: layer.moe_config.moe_parallel_config.enable_eplb,
    ),
    Feature("VLLM_BATCH_INVARIANT is set", way_out="unset it", experts=lambda _: envs.VLLM_BATCH_INVARIANT),
    Feature(
        "--moe-backend is {}",
        Way.FAST_PATH | Way.DISPATCHED,
        "drop one",
        experts=lambda layer: layer.moe_config.moe_backend != "auto" and layer.moe_config.moe_backend,
    ),
    Feature(
        "--cpu-offload-gb is {}",
        ~Way.OFFLOADED,
        "drop one",
        engine=lambda config: config.offload_config.uva.cpu_offload_gb,
    ),
    Feature(
        "--offload-group-size is {}",
        ~Way.OFFLOADED,
        "drop one",
        engine=lambda config: config.offload_config.prefetch.offload_group_size,
    ),
    Feature(
        ON_THE_CPU,
        runner=lambda runner: any(
            getattr(each, "_vllm_is_uva_offloaded", False) for each in runner.routed_experts.parameters()
        ),
    ),
    Feature(
        "the model emulates quantised activations",
        experts=lambda layer: getattr(layer.moe_config, "qat_activation_key", None) is not None,
    ),
    Feature(
        "the model sums the experts itself",
        experts=lambda layer: getattr(layer.moe_config, "use_deferred_moe_finalize", False),
    ),
    Feature("vLLM's kernel also reduces across ranks", runner=lambda runner: runner._fused_output_is_reduced),
)


def obstacle(way: Way, engine: Any = None, experts: Any = None, runner: Any = None) -> Feature | None:
    """The first feature that rules this way out, as far as what is given shows, with its value filled in."""
    experts = experts if runner is None else runner.routed_experts
    for feature in FEATURES:
        if way in feature.allows:
            continue
        for probe, subject in (
            (feature.engine, engine),
            (feature.experts, experts),
            (feature.runner, runner),
        ):
            if probe and subject is not None and (value := probe(subject)):
                return feature._replace(reason=feature.reason.format(value))
    return None
