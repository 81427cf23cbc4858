"""After loading: describe, plan and guard each MoE layer, agree with the other ranks, and say so."""

import dataclasses
import hashlib
from collections import Counter, defaultdict
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from .. import _settings
from .._settings import PluginError, logger
from .describe import RUNNERS, describe, parallelism_of
from .fast_path import AdoptedLayer, Kernels
from .gate import GateSite
from .guard import Guard
from .plan import Plan, choose_backend, device_of, name_of, plan, plan_dispatch, strictest
from .record import Unsupported
from .weights import find_storage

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
    device = device_of(place, _settings.backend())
    backend = choose_backend(device, _settings.backend())

    # Every rank has the same parallelism, so either all of them return here or none does.
    dispatched = [plan_dispatch(parallelism_of(runner)) for runner in runners]
    candidates = [runner for runner, left in zip(runners, dispatched, strict=True) if left is None]
    guard = Guard(vllm_config, place, device)
    prepared = [_prepare(runner, guard) for runner in candidates]
    plans = _agree([decision for decision, _ in prepared], candidates)

    for runner, decision in zip(candidates, plans, strict=True):
        if decision.hopeless or (decision.wrong and (required or _settings.is_forced())):
            raise PluginError(f"moe plugin: {runner.layer_name}: {decision.reason}. {_way_out(decision)}")
    everything = [*plans, *filter(None, dispatched)]
    if required and not any(decision.backend or decision.by_choice for decision in everything):
        raise PluginError(
            f"moe plugin: --plugins moe was given, but no layer can use it: {everything[0].reason}. "
            "Drop the flag to serve with vLLM's own kernels."
        )

    places = _places(model)
    for runner, decision, (_, kernels) in zip(candidates, plans, prepared, strict=True):
        if type(runner).__name__ in RUNNERS:
            site = GateSite.find(runner, places)
            runner._moe_plugin = AdoptedLayer(runner, site, decision, kernels if decision.backend else None)
    _mark_compile_cache(vllm_config, everything)
    vars(model)[REPORT] = _report(everything, backend, name_of(device))


def _refuse_model_without_runners(vllm_config: Any) -> None:
    config = vllm_config.model_config
    # A pipeline stage may hold only the dense layers.
    if vllm_config.parallel_config.pipeline_parallel_size == 1 or not config.is_moe:
        raise PluginError(
            f"moe plugin: --plugins moe was given, but {config.model} has none of vLLM's MoE layers; "
            "drop the flag"
        )


def _prepare(runner: Any, guard: Guard) -> tuple[Plan, Kernels | None]:
    """Never raises: a rank that did would leave the others waiting in `_agree`."""
    try:
        record = describe(runner)
        decision = plan(record, guard.device, _settings.backend())
        if decision.backend is None:
            return decision, None
        kernels = Kernels(runner, record, find_storage(runner.routed_experts.quant_method), decision.backend)
        return guard.judge(kernels), kernels
    except Unsupported as error:
        return Plan(reason=str(error), hopeless=not _upstream_has_kernel(runner)), None
    except Exception as error:
        logger.debug("moe plugin: cannot read %s", runner.layer_name, exc_info=True)
        return Plan(reason=f"the plugin cannot read the layer ({type(error).__name__}: {error})"), None


def _upstream_has_kernel(runner: Any) -> bool:
    if not _settings.host():
        return True
    from .._host.moe import can_run

    return can_run(runner.routed_experts)


def _agree(plans: list[Plan], runners: list[Any]) -> list[Plan]:
    """One collective, which every rank reaches whatever it has found."""
    if not any(runner.moe_config.tp_size * runner.moe_config.ep_size > 1 for runner in runners):
        return plans
    group = get_tp_group()
    gathered: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(gathered, plans, group=group.cpu_group)
    return [strictest(opinions) for opinions in zip(*gathered, strict=True)]


def _way_out(decision: Plan) -> str:
    if decision.hopeless:
        return "vLLM cannot run this layer here either; use another checkpoint or device."
    return (
        f"Drop --plugins moe and {_settings.BACKEND} to leave the layer to vLLM, "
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
        outline = [extra.get("moe_plugin_plan"), *(dataclasses.replace(each, reason="") for each in plans)]
        extra["moe_plugin_plan"] = hashlib.sha256(repr(outline).encode()).hexdigest()[:16]


def _report(plans: list[Plan], backend: str, device: str) -> list[str]:
    taken = sum(decision.backend is not None for decision in plans)
    lines = [f"moe plugin: {taken}/{len(plans)} layers on {backend} ({device})"]
    logger.info(lines[0])
    for decision, count in Counter(decision for decision in plans if decision.reason).items():
        part = "" if decision.backend is None else " at prefill" if decision.decode else " at decode"
        lines.append(f"moe plugin: {count}/{len(plans)} layers left to vLLM{part}: {decision.reason}")
        (logger.warning if decision.wrong else logger.info)(lines[-1])
    return lines
