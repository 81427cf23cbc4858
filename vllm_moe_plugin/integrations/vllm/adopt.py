"""After loading: describe, plan and guard each MoE layer, agree with the other ranks, and say so."""

import functools
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ... import settings
from ...ops.backends.plan import Plan, Span
from ...ops.checks import Unservable, Unsupported
from ...plan.guard import Guard
from ...plan.layer import Source
from ...plan.plan import plan, strictest
from ...plan.record import LayerRecord
from ...plan.trial import Trial, projection_fault
from ...runners import Platform, platform_on
from ...settings import PluginError, logger
from .describe import describe
from .fast_path import AdoptedLayer
from .features import ON_THE_CPU, RUNNERS, Way, dispatches, obstacle
from .gate import GateSite
from .gaudi import lend_router
from .methods import method_of
from .offload import pool_of, race_misses
from .report import REPORT, Report
from .upstream import Upstream


class Judged(NamedTuple):
    plan: Plan
    record: LayerRecord | None = None
    source: Source | None = None


def adopt(model: torch.nn.Module, vllm_config: Any, required: bool = False) -> None:
    """With `required`, raise PluginError unless the plugin ends up active."""
    adoption(model, vllm_config, required)()


def adoption(
    model: torch.nn.Module, vllm_config: Any, required: bool, may_capture: bool = True, draft: bool = False
) -> Callable[[], None]:
    """`adopt`, for later. The gates are found now: vllm-gaudi hands one even to runners built without."""
    places = _places(model)
    sites = {each: GateSite.find(each, places) for each in model.modules() if isinstance(each, MoERunner)}
    return functools.partial(_adopt, model, sites, vllm_config, required, may_capture, draft)


def _adopt(
    model: torch.nn.Module,
    sites: dict[Any, GateSite],
    vllm_config: Any,
    required: bool,
    may_capture: bool,
    draft: bool,
) -> None:
    if not sites:
        if required:
            _refuse_model_without_runners(vllm_config)
        return
    for runner in sites:
        runner._moe_plugin = None
    device = torch.device(vllm_config.device_config.device_type)
    platform = platform_on(
        device, settings.backend(), getattr(vllm_config.model_config, "enforce_eager", False)
    )
    backend, start = platform.choose_backend(settings.backend()), time.monotonic()
    if settings.reencodes() and not platform.reencodes:
        raise PluginError(f"moe plugin: {settings.REENCODE} is fp8, which is only for Gaudi; unset it")

    first = next(iter(sites)).moe_config
    # A range counts the rows that arrive after dispatch.
    most_tokens = vllm_config.scheduler_config.max_num_batched_tokens * first.dp_size * first.pcp_size
    guard = Guard(platform, most_tokens, may_capture and platform.can_time())
    with set_current_vllm_config(vllm_config):
        judged = [_judge(runner, vllm_config, platform, guard, backend) for runner in sites]
    plans = _agree(judged, list(sites))
    for decision, (_, record, _) in zip(plans, judged, strict=True):
        if record:
            guard.store(record, decision)
    plans = [
        _settled(runner, each.source, decision, platform)
        for runner, each, decision in zip(sites, judged, plans, strict=True)
    ]
    _stop_if_need_be(dict(zip(sites, plans, strict=True)), required)

    for runner, decision, (_, record, source) in zip(sites, plans, judged, strict=True):
        if type(runner).__name__ not in RUNNERS:
            continue
        kernels = None
        if decision.backend and record and source:
            kernels = platform.prepare(record, source, decision.for_serving(record.work, platform.profile))
            kernels.bind()
        runner._moe_plugin = layer = AdoptedLayer(
            runner, sites[runner], decision, kernels, platform.inlines_everything
        )
        if kernels and (layer.dispatched or layer.adapters):
            layer.join_vllms_kernel()
        left = [min(span.last, most_tokens) for span in decision.spans if not span.kernels]
        if record and left and decision.at(most_tokens).kernels and not platform.inlines_everything:
            layer.reserve = functools.partial(Upstream(runner, vllm_config, device).reserve, record, left)
    _mark_compile_cache(model, vllm_config, plans)
    seconds = time.monotonic() - start if guard.trials else None
    vars(model)[REPORT] = Report(plans, backend, platform.profile.name, seconds, draft)
    if pool := pool_of(model):
        if pool.mailbox:
            pooled = [each._moe_plugin.kernels for each in sites if each._moe_plugin.kernels.record.offloaded]
            race_misses(pool, pooled, platform.can_time())
        pool.clear()  # the trials' random tokens say nothing of real ones
        pool.forget_counts()


def _settled(runner: Any, source: Source | None, decision: Plan, platform: Platform) -> Plan:
    left = platform.dispatches_itself and dispatches(runner) and not decision.spans[0].no_fallback
    if left and lend_router(runner, platform):
        return Plan.left(f"{decision.spans[0].reason}; the plugin's router chooses", by_choice=True)
    return platform.settle(runner.routed_experts, source, decision)


def _stop_if_need_be(plans: dict[Any, Plan], required: bool) -> None:
    for runner, decision in plans.items():
        objection = decision.objection
        if objection and (objection.no_fallback or (objection.wrong and (required or settings.is_forced()))):
            raise PluginError(f"moe plugin: {runner.layer_name}: {objection.reason}. {_way_out(objection)}")
    spans = [span for each in plans.values() for span in each.spans]
    if required and not any(span.kernels or span.by_choice for span in spans):
        raise PluginError(
            f"moe plugin: --plugins moe was given, but no layer can use it: {spans[0].reason}. "
            "Drop the flag to serve with vLLM's own kernels."
        )


def _refuse_model_without_runners(vllm_config: Any) -> None:
    config = vllm_config.model_config
    # A pipeline stage may hold only the dense layers.
    if vllm_config.parallel_config.pipeline_parallel_size == 1 or not config.is_moe:
        raise PluginError(
            f"moe plugin: --plugins moe was given, but {config.model} has none of vLLM's MoE layers; "
            "drop the flag"
        )


def planned(runner: Any, platform: Platform, backend: str) -> Judged:
    """What can be decided with no weights. `explain` stops here."""
    owned = _is_owned(runner)
    way = Way.DISPATCHED if dispatches(runner) and not platform.dispatches_itself else Way.FAST_PATH
    try:
        if found := obstacle(way, runner=runner):
            raise Unsupported(found.reason)
        record, source = describe(runner, platform.source_of)
    except Unsupported as error:
        no_fallback = owned or isinstance(error, Unservable) or not _upstream_has_kernel(runner)
        return Judged(Plan.left(str(error), no_fallback=no_fallback))
    return Judged(plan(record, platform.profile, backend), record, source)


def _is_owned(runner: Any) -> bool:
    return getattr(method_of(runner.routed_experts), "owned", False)


def _judge(runner: Any, vllm_config: Any, platform: Platform, guard: Guard, backend: str) -> Judged:
    """Never raises: a rank that did would leave the others waiting in `_agree`."""
    owned = _is_owned(runner)
    try:
        decision, record, source = planned(runner, platform, backend)
        if not (record and source and (decision.backend or owned)):
            return Judged(decision)
        if source.experts().matrices[0].data.device.type != platform.device.type:
            return Judged(Plan.left(ON_THE_CPU, no_fallback=owned))
        rival = Upstream(runner, vllm_config, platform.device)
        judge = functools.partial(_judge_owned, guard) if owned else guard.judge
        verdict = judge(record, source, decision, rival)
        if runner.moe_config.is_lora_enabled and verdict.backend:
            kernel = next(span.kernels[0] for span in verdict.spans if span.kernels)
            if reason := guard.once(
                record, lambda: projection_fault(Trial(platform, record, source, kernel))
            ):
                verdict = Plan((Span(reason=reason, wrong=True, no_fallback=owned),))
        return Judged(verdict, record, source)
    except Exception as error:
        logger.debug("moe plugin: cannot read %s", runner.layer_name, exc_info=True)
        reason = f"the plugin cannot read the layer ({type(error).__name__}: {error})"
        return Judged(Plan.left(reason, no_fallback=owned))


def _judge_owned(guard: Guard, record: LayerRecord, source: Source, decision: Plan, rival: Upstream) -> Plan:
    """There is no upstream to race or fall back on, so a failed layer moves to the `torch` back end."""
    verdict = guard.judge(record, source, decision, rival) if decision.backend else decision
    if (fault := verdict.objection) and not (settings.is_forced() or record.offloaded):
        logger.warning("moe plugin: trying the slower torch back end, because %s", fault.reason)
        verdict = guard.judge(record, source, plan(record, guard.platform.profile, "torch"), rival)
    return Plan.left(fault.reason, no_fallback=True) if (fault := verdict.objection) else verdict


def _upstream_has_kernel(runner: Any) -> bool:
    if not settings.host():
        return True
    from .host.moe import can_run

    return can_run(runner.routed_experts)


def _agree(judged: list[Judged], runners: list[Any]) -> list[Plan]:
    """One collective, which every rank reaches whatever it has found."""
    if not any(runner.moe_config.tp_size * runner.moe_config.ep_size > 1 for runner in runners):
        return [each.plan for each in judged]
    group = get_ep_group() if any(map(dispatches, runners)) else get_tp_group()
    mine = [Judged(each.plan, each.record) for each in judged]
    gathered: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(gathered, mine, group=group.cpu_group)
    # Ranks with the same layer share a cached verdict, so they take the kernels of the first of them.
    return [
        strictest(
            [next(each.plan for each in ranks if each.record == own.record), *(each.plan for each in ranks)]
        )
        for own, *ranks in zip(mine, *gathered, strict=True)
    ]


def _way_out(objection: Span) -> str:
    if objection.no_fallback:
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


def _mark_compile_cache(model: torch.nn.Module, vllm_config: Any, plans: list[Plan]) -> None:
    """vLLM keys its compiled graphs by its config, and another plan traces to another graph."""
    outline = [
        len(pool.layers) if (pool := pool_of(model)) else 0,
        *([(span.last, span.kernels[:1]) for span in each.spans] for each in plans),
    ]
    # A multimodal model's language model is compiled under a copy of the config.
    configs = [vllm_config, *(getattr(module, "vllm_config", None) for module in model.modules())]
    extras = [config.additional_config for config in configs if hasattr(config, "additional_config")]  # type: ignore[union-attr]
    for extra in {id(each): each for each in extras}.values():
        if isinstance(extra, dict):
            marked = repr([extra.get("moe_plugin_plan"), outline])
            extra["moe_plugin_plan"] = hashlib.sha256(marked.encode()).hexdigest()[:16]
        else:
            logger.warning("moe plugin: additional_config is no dict, so compiled graphs are not cached")
            os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
