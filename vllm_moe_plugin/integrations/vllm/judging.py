"""Decide who runs each layer: read it, plan it, try the plan, and agree with the other ranks."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ... import settings
from ...ops.backends.plan import Plan, Span
from ...ops.backends.triton import TRITON
from ...ops.checks import Unservable, Unsupported
from ...plan.guard import Guard
from ...plan.plan import plan, strictest
from ...plan.platform import Platform
from ...plan.record import LayerRecord
from ...plan.subject import Subject, Surroundings
from ...plan.trial import Trial
from ...settings import logger
from .serving import modular
from .serving.gate import GateSite
from .serving.lora_check import lora_fault
from .serving.surroundings import SharedBeside, WholeBlock
from .upstream.describe import describe, experts_of
from .upstream.features import ON_THE_CPU, Mode, mode_of, obstacle
from .upstream.layer import Options, options_of_runner, reading
from .upstream.methods import is_owned
from .upstream.rival import Upstream


class Judged(NamedTuple):
    """What has been decided of one layer. The last two are None if it could not be read."""

    plan: Plan
    record: LayerRecord | None = None
    subject: Subject | None = None


def planned(
    site: GateSite, platform: Platform, backend: str, fuses: bool = True, witnessed: bool = False
) -> Judged:
    """Decide all that needs no trial. `explain`, whose tensors have no values, stops here."""
    runner = site.runner
    try:
        options = _allowed_options(runner, platform)
        sums = _sums_its_block(runner, options) and not platform.inlines_everything
        record, source = describe(runner, platform.custody.source_of, skips_padding=sums)
    except Unsupported as error:
        no_fallback = isinstance(error, Unservable) or not _upstream_has_kernel(runner)
        return Judged(Plan.left(str(error), no_fallback=no_fallback))

    surroundings: Surroundings = SharedBeside(runner, options.dispatches)
    if sums:
        block = WholeBlock(runner, site, platform.device)
        routes_alone = record.routing is not None and record.shared is None and not record.offloaded
        if fuses and routes_alone and backend == TRITON.name:
            block.choose_parts(record.shape.hidden, record.logit_count, witnessed)
            record = replace(record, block=block.shape)
        surroundings = block
    return Judged(plan(record, platform.profile, backend), record, Subject(source, surroundings=surroundings))


@reading()
def _allowed_options(runner: MoERunner, platform: Platform) -> Options:
    """Return the layer's options, or raise Unsupported for the first that we cannot honour."""
    options = options_of_runner(runner)
    mode = mode_of(options, platform.dispatches_itself)
    found = obstacle(mode, options)
    if found:
        raise Unsupported(found.reason)
    if mode is Mode.DISPATCHED:
        modular.check_sent_tokens(runner.routed_experts)
    return options


def _sums_its_block(runner: MoERunner, options: Options) -> bool:
    """Whether nothing of vLLM's comes between the block's parts, so that the plugin can run them all."""
    return type(runner).__name__ == "MoERunner" and not (
        options.lora or options.transforms or options.dispatches
    )


def _upstream_has_kernel(runner: MoERunner) -> bool:
    if is_owned(runner.routed_experts):
        return False
    if settings.host():  # where its stand-in for a kernel reads the layer as we do
        try:
            experts_of(runner.routed_experts)
        except Unsupported:
            return False
    return True


def _unreadable(runner: MoERunner, error: Exception) -> Judged:
    """Leave a layer that raised. A rank that raised itself would leave the others waiting in `agree`."""
    logger.debug("moe plugin: cannot read %s", runner.layer_name, exc_info=error)
    reason = f"the plugin cannot read the layer ({type(error).__name__}: {error})"
    return Judged(Plan.left(reason, no_fallback=is_owned(runner.routed_experts)))


def read(site: GateSite, vllm_config: VllmConfig, platform: Platform, backend: str, fuses: bool) -> Judged:
    """Plan one layer, and make it ready for its trial."""
    runner = site.runner
    try:
        rival = Upstream(runner, vllm_config, platform.device)
        with torch.no_grad(), rival.undisturbed():
            decision, record, subject = planned(site, platform, backend, fuses, witnessed=True)
        if not (subject and (decision.backend or not rival.is_fallback)):
            return Judged(decision)
        if subject.source.experts().matrices[0].data.device.type != platform.device.type:
            return Judged(Plan.left(ON_THE_CPU, no_fallback=is_owned(runner.routed_experts)))
        return Judged(decision, record, replace(subject, rival=rival))
    except Exception as error:
        return _unreadable(runner, error)


def judge_all(runners: list[MoERunner], layers: list[Judged], guard: Guard, fused_lora: bool) -> list[Judged]:
    """Try each kind of layer once. Layers of one kind take turns while they are timed.

    `fused_lora` says whether the model's adapters have one update for gate and up together.
    """
    kinds = defaultdict(list)
    for index, each in enumerate(layers):
        if each.record and each.subject:
            kinds[each.record, each.subject.rival.name].append(index)
    judged = list(layers)
    for (record, _), indices in kinds.items():
        runner = runners[indices[0]]
        subjects = list(filter(None, (layers[index].subject for index in indices)))
        try:
            verdict = _judge(guard, record, subjects, layers[indices[0]].plan)
            if runner.moe_config.is_lora_enabled and verdict.backend:
                verdict = _with_adapters(verdict, guard, runner, record, subjects[0], fused_lora)
        except Exception as error:
            verdict = _unreadable(runner, error).plan
        for index in indices:
            judged[index] = layers[index]._replace(plan=verdict)
    return judged


def _judge(guard: Guard, record: LayerRecord, subjects: list[Subject], decision: Plan) -> Plan:
    """Try the plan. Where it fails, and upstream is missing or known to be wrong, try `torch` instead."""
    verdict = guard.judge(record, subjects, decision) if decision.backend else decision
    objection = verdict.objection
    if objection is None or (subjects[0].rival.is_fallback and not objection.no_fallback):
        return verdict
    if not (settings.is_forced() or record.offloaded):
        logger.warning("moe plugin: trying the slower torch back end, because %s", objection.reason)
        verdict = guard.judge(record, subjects, plan(record, guard.platform.profile, "torch"))
    return Plan.left(verdict.objection.reason, no_fallback=True) if verdict.objection else verdict


def _with_adapters(
    verdict: Plan, guard: Guard, runner: MoERunner, record: LayerRecord, subject: Subject, fused_lora: bool
) -> Plan:
    kernel = next(span.kernels[0] for span in verdict.spans if span.kernels)
    with torch.no_grad(), guard.platform.trying():
        fault = lora_fault(runner, Trial(guard.platform, record, subject, kernel), fused_lora)
    if not fault:
        return verdict
    return Plan((Span(reason=fault, wrong=True, no_fallback=not subject.rival.is_fallback),))


def agree(judged: list[Judged], vllm_config: VllmConfig) -> list[Plan]:
    """Make one plan of all ranks' for each layer. Every rank reaches this, whatever it has found."""
    parallel = vllm_config.parallel_config
    spans_engines = parallel.data_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
    if not (spans_engines or parallel.tensor_parallel_size > 1):
        return [each.plan for each in judged]
    group = get_ep_group() if spans_engines else get_tp_group()
    mine = [Judged(each.plan, each.record) for each in judged]
    gathered: list[list[Judged]] = [mine] * group.world_size
    torch.distributed.all_gather_object(gathered, mine, group=group.cpu_group)
    plans = []
    for own, *ranks in zip(mine, *gathered, strict=True):
        # Ranks with the same layer share a stored verdict, so they take the kernels of the first of them.
        leader = next(each.plan for each in ranks if each.record == own.record)
        plans.append(strictest([leader, *(each.plan for each in ranks)]))
    return plans
