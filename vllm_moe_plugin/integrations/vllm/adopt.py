"""After loading: describe, plan and guard each MoE layer, agree with the other ranks, and say so."""

import functools
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ... import settings
from ...ops.backends.plan import Plan, Span
from ...ops.backends.prepared import BACKENDS
from ...ops.checks import Unservable, Unsupported
from ...plan.guard import Guard, Serving
from ...plan.layer import Source
from ...plan.plan import plan, strictest
from ...plan.record import LayerRecord
from ...plan.subject import Subject, Surroundings
from ...plan.trial import Trial, projection_fault
from ...runners import Platform, platform_on
from ...settings import PluginError, logger
from .describe import describe
from .fast_path import AdoptedLayer
from .features import ON_THE_CPU, RUNNERS, Way, dispatches, obstacle, sums_its_block
from .gate import GateSite
from .gaudi import lend_router
from .methods import method_of
from .offload import pool_of, race_misses
from .report import REPORT, Report
from .surroundings import SharedBeside, WholeBlock
from .upstream import Upstream
from .whole_layer import WholeLayer


class Judged(NamedTuple):
    """What has been decided of one layer. The last two are None if it could not be read."""

    plan: Plan
    record: LayerRecord | None = None
    subject: Subject | None = None


def adopt(model: torch.nn.Module, vllm_config: VllmConfig, required: bool = False) -> None:
    """Take over the model's MoE layers. With `required`, raise PluginError unless some can be."""
    adoption(model, vllm_config, required)()


def adoption(
    model: torch.nn.Module,
    vllm_config: VllmConfig,
    required: bool,
    may_capture: bool = True,
    draft: bool = False,
) -> Callable[[], None]:
    """Return `adopt`, for later. The gates are found now: vllm-gaudi hands one even to runners without."""
    sites = gate_sites(model)
    return functools.partial(_adopt, model, sites, vllm_config, required, may_capture, draft)


def gate_sites(model: torch.nn.Module) -> dict[MoERunner, GateSite]:
    """Find each of the model's runners, and where its gate lives."""
    places = _places(model)
    return {each: GateSite.find(each, places) for each in model.modules() if isinstance(each, MoERunner)}


def _adopt(
    model: torch.nn.Module,
    sites: dict[MoERunner, GateSite],
    vllm_config: VllmConfig,
    required: bool,
    may_capture: bool,
    draft: bool,
) -> None:
    if not sites:
        if required:
            _refuse_model_without_runners(vllm_config)
        return
    start = time.monotonic()
    runners = list(sites)
    for runner in runners:
        runner._moe_plugin = None
    device = torch.device(vllm_config.device_config.device_type)
    eager = vllm_config.model_config is not None and vllm_config.model_config.enforce_eager
    platform = platform_on(device, settings.backend(), eager)
    backend = platform.choose_backend(settings.backend())
    if settings.reencodes() and not platform.reencodes:
        raise PluginError(f"moe plugin: {settings.REENCODE} is fp8, which is only for Gaudi; unset it")

    guard = Guard(platform, _serving(vllm_config, runners[0], timed=may_capture and platform.can_time()))
    with set_current_vllm_config(vllm_config):
        # In sleep mode's memory pool, which is where no graph can be captured, a fused block's counts
        # would not survive a deep sleep.
        read = [_read(sites[each], vllm_config, platform, backend, fuses=may_capture) for each in runners]
        judged = _judge_all(runners, read, guard)
    plans = _agree(judged, runners)
    for decision, each in zip(plans, judged, strict=True):
        if each.record:
            guard.store(each.record, decision)
    plans = [
        _settled(runner, each.subject.source if each.subject else None, decision, platform)
        for runner, each, decision in zip(runners, judged, plans, strict=True)
    ]
    _stop_if_need_be(dict(zip(runners, plans, strict=True)), required)
    judged = [each._replace(plan=decision) for each, decision in zip(judged, plans, strict=True)]

    with set_current_vllm_config(vllm_config):
        for record, each in {each.record: each for each in judged}.items():
            if record and each.subject:
                guard.warm_up(record, each.subject, each.plan)
    for runner, each in zip(runners, judged, strict=True):
        if type(runner).__name__ in RUNNERS:
            _install(sites[runner], each, platform, guard.serving.most_tokens)
    _mark_compile_cache(model, vllm_config, plans, [site.owned for site in sites.values()])
    seconds = time.monotonic() - start if guard.trials else None
    blocks = [each._moe_plugin.block for each in runners if isinstance(each._moe_plugin, WholeLayer)]
    notes = [line for block in blocks for line in block.account()]
    vars(model)[REPORT] = Report(plans, backend, platform.profile.name, seconds, draft, notes)
    if pool := pool_of(model):
        if pool.mailbox:
            pooled = [each._moe_plugin.kernels for each in sites if each._moe_plugin.kernels.record.offloaded]
            race_misses(pool, pooled, platform.can_time())
        pool.clear()  # the trials' random tokens say nothing of real ones
        pool.forget_counts()


def _serving(vllm_config: VllmConfig, runner: MoERunner, timed: bool) -> Serving:
    # A range counts the rows that arrive after dispatch.
    senders = runner.moe_config.dp_size * runner.moe_config.pcp_size
    compilation = vllm_config.compilation_config
    has_graphs = compilation.cudagraph_mode not in (None, CUDAGraphMode.NONE)
    graphed_tokens = (compilation.max_cudagraph_capture_size or 0) if has_graphs else 0
    most_tokens = vllm_config.scheduler_config.max_num_batched_tokens
    return Serving(most_tokens * senders, graphed_tokens * senders, timed)


def _install(site: GateSite, judged: Judged, platform: Platform, most_tokens: int) -> None:
    """Bind the layer's kernels, and give its runner the way into them."""
    runner = site.runner
    decision, record, subject = judged
    if not (decision.backend and record and subject):
        runner._moe_plugin = AdoptedLayer(runner, site, decision, None, platform.inlines_everything)
        return
    kernels = platform.prepare(record, subject.source, decision.for_serving(record.work, platform.profile))
    kernels.bind()
    layer: AdoptedLayer
    if isinstance(subject.surroundings, WholeBlock):
        layer = WholeLayer(runner, subject.surroundings, decision, kernels)
        is_fused = any(span.kernels[0].fused for span in kernels.plan.spans)
        if is_fused and record.block and record.block.gate_dtype:
            site.take_from_block()
    else:
        layer = AdoptedLayer(runner, site, decision, kernels, platform.inlines_everything)
    runner._moe_plugin = layer
    if layer.dispatched or layer.adapters:
        layer.join_vllms_kernel()
    left = [min(span.last, most_tokens) for span in decision.spans if not span.kernels]
    if left and decision.at(most_tokens).kernels and not platform.inlines_everything:
        assert isinstance(subject.rival, Upstream)
        layer.reserve = functools.partial(subject.rival.reserve, record, left)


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


def planned(
    site: GateSite, platform: Platform, backend: str, fuses: bool = True, witnessed: bool = False
) -> Judged:
    """Decide all that needs no trial. `explain`, whose tensors have no values, stops here."""
    runner = site.runner
    way = Way.DISPATCHED if dispatches(runner) and not platform.dispatches_itself else Way.FAST_PATH
    try:
        if found := obstacle(way, runner=runner):
            raise Unsupported(found.reason)
        sums = sums_its_block(runner) and not platform.inlines_everything
        record, source = describe(runner, platform.source_of, skips_padding=sums)
    except Unsupported as error:
        no_fallback = _is_owned(runner) or isinstance(error, Unservable) or not _upstream_has_kernel(runner)
        return Judged(Plan.left(str(error), no_fallback=no_fallback))

    surroundings: Surroundings = SharedBeside(runner)
    if sums:
        surroundings = block = WholeBlock(runner, site, platform.device)
        routes_alone = record.routing is not None and record.shared is None and not record.offloaded
        if fuses and routes_alone and BACKENDS[backend].fuses_blocks:
            block.choose_parts(record.shape.hidden, record.logit_count, witnessed)
            record = replace(record, block=block.shape)
    return Judged(plan(record, platform.profile, backend), record, Subject(source, surroundings=surroundings))


def _is_owned(runner: MoERunner) -> bool:
    return getattr(method_of(runner.routed_experts), "owned", False)


def _unreadable(runner: MoERunner, error: Exception) -> Judged:
    """Leave a layer that raised. A rank that raised itself would leave the others waiting in `_agree`."""
    logger.debug("moe plugin: cannot read %s", runner.layer_name, exc_info=error)
    reason = f"the plugin cannot read the layer ({type(error).__name__}: {error})"
    return Judged(Plan.left(reason, no_fallback=_is_owned(runner)))


def _read(site: GateSite, vllm_config: VllmConfig, platform: Platform, backend: str, fuses: bool) -> Judged:
    """Plan one layer, and make it ready for its trial."""
    runner = site.runner
    try:
        rival = Upstream(runner, vllm_config, platform.device)
        with torch.no_grad(), rival.undisturbed():
            decision, record, subject = planned(site, platform, backend, fuses, witnessed=True)
        if not (subject and (decision.backend or _is_owned(runner))):
            return Judged(decision)
        if subject.source.experts().matrices[0].data.device.type != platform.device.type:
            return Judged(Plan.left(ON_THE_CPU, no_fallback=_is_owned(runner)))
        return Judged(decision, record, replace(subject, rival=rival))
    except Exception as error:
        return _unreadable(runner, error)


def _judge_all(runners: list[MoERunner], read: list[Judged], guard: Guard) -> list[Judged]:
    """Try each kind of layer once. Layers of one kind take turns while they are timed."""
    kinds = defaultdict(list)
    for index, each in enumerate(read):
        if each.record and each.subject:
            kinds[each.record, each.subject.rival.name].append(index)
    judged = list(read)
    for (record, _), indices in kinds.items():
        runner = runners[indices[0]]
        subjects = [subject for index in indices if (subject := read[index].subject)]
        try:
            verdict = _judge(runner, record, subjects, read[indices[0]].plan, guard)
        except Exception as error:
            verdict = _unreadable(runner, error).plan
        for index in indices:
            judged[index] = read[index]._replace(plan=verdict)
    return judged


def _judge(
    runner: MoERunner, record: LayerRecord, subjects: list[Subject], decision: Plan, guard: Guard
) -> Plan:
    owned = _is_owned(runner)
    if owned:
        verdict = _judge_owned(guard, record, subjects, decision)
    else:
        verdict = guard.judge(record, subjects, decision)
    if not (runner.moe_config.is_lora_enabled and verdict.backend):
        return verdict
    kernel = next(span.kernels[0] for span in verdict.spans if span.kernels)
    reason = guard.once(record, lambda: projection_fault(Trial(guard.platform, record, subjects[0], kernel)))
    return Plan((Span(reason=reason, wrong=True, no_fallback=owned),)) if reason else verdict


def _judge_owned(guard: Guard, record: LayerRecord, subjects: list[Subject], decision: Plan) -> Plan:
    """Judge a layer that has no upstream to race or fall back on. If it fails, it moves to `torch`."""
    verdict = guard.judge(record, subjects, decision) if decision.backend else decision
    if verdict.objection and not (settings.is_forced() or record.offloaded):
        logger.warning("moe plugin: trying the slower torch back end, because %s", verdict.objection.reason)
        verdict = guard.judge(record, subjects, plan(record, guard.platform.profile, "torch"))
    return Plan.left(verdict.objection.reason, no_fallback=True) if verdict.objection else verdict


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


def _mark_compile_cache(
    model: torch.nn.Module, vllm_config: VllmConfig, plans: list[Plan], gates_inside: list[bool]
) -> None:
    """vLLM keys its compiled graphs by its config, and another plan traces to another graph."""
    outline = [
        len(pool.layers) if (pool := pool_of(model)) else 0,
        gates_inside,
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
