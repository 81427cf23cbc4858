"""After loading: describe, plan and guard each MoE layer, agree with the other ranks, and say so."""

import hashlib
from collections import Counter, defaultdict
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ... import settings
from ...ops.checks import Unsupported
from ...plan.guard import Guard
from ...plan.plan import Plan, Span, plan, plan_dispatch, strictest
from ...plan.record import LayerRecord
from ...runners import runner_on
from ...settings import PluginError, logger
from .describe import RUNNERS, describe, parallelism_of, weights_of
from .fast_path import AdoptedLayer
from .gate import GateSite
from .upstream import Upstream

REPORT = "_moe_plugin_report"  # where a model keeps the lines that were logged for it


def adopt(model: torch.nn.Module, vllm_config: Any, required: bool = False) -> None:
    """With `required`, raise PluginError unless the plugin ends up active."""
    runners = [module for module in model.modules() if isinstance(module, MoERunner)]
    if not runners:
        if required:
            _refuse_model_without_runners(vllm_config)
        return
    for runner in runners:
        runner._moe_plugin = None
    place = torch.device(vllm_config.device_config.device_type)
    platform = runner_on(place, settings.backend(), getattr(vllm_config.model_config, "enforce_eager", False))
    backend = platform.choose_backend(settings.backend())

    # Every rank has the same parallelism, so either all of them return here or none does.
    dispatched = [plan_dispatch(parallelism_of(runner)) for runner in runners]
    candidates = [runner for runner, left in zip(runners, dispatched, strict=True) if left is None]
    guard = Guard(
        platform, vllm_config.scheduler_config.max_num_batched_tokens, platform.can_time(vllm_config)
    )
    judged = [_judge(runner, vllm_config, guard, backend) for runner in candidates]
    plans = _agree([decision for decision, _ in judged], candidates)

    for runner, decision in zip(candidates, plans, strict=True):
        objection = decision.objection
        if objection and (objection.hopeless or (objection.wrong and (required or settings.is_forced()))):
            raise PluginError(f"moe plugin: {runner.layer_name}: {objection.reason}. {_way_out(objection)}")
    everything = [*plans, *filter(None, dispatched)]
    if required and not any(span.kernels or span.by_choice for each in everything for span in each.spans):
        raise PluginError(
            f"moe plugin: --plugins moe was given, but no layer can use it: {everything[0].spans[0].reason}. "
            "Drop the flag to serve with vLLM's own kernels."
        )

    places = _places(model)
    for runner, decision, (_, record) in zip(candidates, plans, judged, strict=True):
        if type(runner).__name__ in RUNNERS:
            kernels = None
            if decision.backend and record:
                source = weights_of(runner.routed_experts, runner.router)
                kernels = platform.prepare(record, source, decision.recipe(record, platform.device))
                kernels.bind()
            site = GateSite.find(runner, places)
            runner._moe_plugin = AdoptedLayer(runner, site, decision, kernels, platform.inlines_everything)
    _mark_compile_cache(vllm_config, everything)
    vars(model)[REPORT] = _report(everything, backend, platform.device.name)


def _refuse_model_without_runners(vllm_config: Any) -> None:
    config = vllm_config.model_config
    # A pipeline stage may hold only the dense layers.
    if vllm_config.parallel_config.pipeline_parallel_size == 1 or not config.is_moe:
        raise PluginError(
            f"moe plugin: --plugins moe was given, but {config.model} has none of vLLM's MoE layers; "
            "drop the flag"
        )


def _judge(runner: Any, vllm_config: Any, guard: Guard, backend: str) -> tuple[Plan, LayerRecord | None]:
    """Never raises: a rank that did would leave the others waiting in `_agree`."""
    try:
        record, place = describe(runner), guard.platform.place
        decision, source = (
            plan(record, guard.platform.device, backend),
            weights_of(runner.routed_experts, runner.router),
        )
        if decision.backend is None:
            return decision, None
        if source.experts().matrices[0].data.device.type != place.type:
            # INC loads on the CPU, and moves each layer as it converts it. What then runs is INC's own op.
            return decision if place.type == "hpu" else Plan.left(
                "its weights are offloaded to the CPU"
            ), record
        return guard.judge(record, source, decision, Upstream(runner, vllm_config, place)), record
    except Unsupported as error:
        return Plan.left(str(error), hopeless=not _upstream_has_kernel(runner)), None
    except Exception as error:
        logger.debug("moe plugin: cannot read %s", runner.layer_name, exc_info=True)
        return Plan.left(f"the plugin cannot read the layer ({type(error).__name__}: {error})"), None


def _upstream_has_kernel(runner: Any) -> bool:
    if not settings.host():
        return True
    from .host.moe import can_run

    return can_run(runner.routed_experts)


def _agree(plans: list[Plan], runners: list[Any]) -> list[Plan]:
    """One collective, which every rank reaches whatever it has found."""
    if not any(runner.moe_config.tp_size * runner.moe_config.ep_size > 1 for runner in runners):
        return plans
    group = get_tp_group()
    gathered: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(gathered, plans, group=group.cpu_group)
    return [strictest(opinions) for opinions in zip(plans, *gathered, strict=True)]


def _way_out(objection: Span) -> str:
    if objection.hopeless:
        return "vLLM cannot run this layer here either; use another checkpoint or device."
    return (
        f"Drop --plugins moe and {settings.BACKEND} to leave the layer to vLLM, "
        "and report the output of `vllm-moe check MODEL --json`."
    )


def _places(model: torch.nn.Module) -> dict[int, list[tuple[torch.nn.Module, str]]]:
    places = defaultdict(list)
    for parent in model.modules():
        for name, child in parent._modules.items():
            if child is not None:
                places[id(child)].append((parent, name))
    return places


def _mark_compile_cache(vllm_config: Any, plans: list[Plan]) -> None:
    """vLLM keys its compiled graphs by its config, and another plan traces to another graph."""
    extra = vllm_config.additional_config
    if isinstance(extra, dict):
        outline = [
            extra.get("moe_plugin_plan"),
            *([(span.last, span.kernels[:1]) for span in each.spans] for each in plans),
        ]
        extra["moe_plugin_plan"] = hashlib.sha256(repr(outline).encode()).hexdigest()[:16]


def _report(plans: list[Plan], backend: str, device: str) -> list[str]:
    taken = sum(decision.backend is not None for decision in plans)
    lines = [f"moe plugin: {taken}/{len(plans)} layers on {backend} ({device})"]
    logger.info(lines[0])
    left = Counter((part, span.reason, span.wrong) for each in plans for part, span in each.objections())
    for (part, reason, wrong), count in left.items():
        lines.append(f"moe plugin: {count}/{len(plans)} layers left to vLLM{part and ' at '}{part}: {reason}")
        (logger.warning if wrong else logger.info)(lines[-1])
    return lines
