"""After loading: have each MoE layer judged, take over those that the plugin serves, and say so."""

import functools
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ... import settings
from ...ops.backends.plan import Plan, Span
from ...ops.measure import misses
from ...ops.offload import Pool
from ...plan.guard import Guard, Serving
from ...plan.layer import PreparedLayer
from ...runners import Platform, platform_on
from ...settings import PluginError, logger
from . import judging, state
from .judging import Judged
from .report import Report
from .serving import modular
from .serving.fast_path import AdoptedLayer
from .serving.gate import GateSite
from .serving.gaudi_router import install_router
from .serving.lora_check import has_fused_adapters
from .serving.runner import PluginRunner
from .serving.surroundings import WholeBlock
from .serving.whole_layer import WholeLayer
from .upstream.faults import fault_in_routing, known_fault
from .upstream.rival import Upstream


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
    """Return `adopt` for later, and do now what must come before other code changes the model."""
    sites = gate_sites(model)  # vllm-gaudi hands a gate even to runners that were built without
    if not sites:
        return functools.partial(_refuse_dense_model, vllm_config) if required else lambda: None
    model_state = state.attach(model)
    for layer in model_state.layers:
        if layer.moe_config.is_lora_enabled:
            modular.give_kernel(layer)  # before vLLM wraps the layer for LoRA
    return Adoption(model, model_state, sites, vllm_config, required, may_capture, draft).run


def gate_sites(model: torch.nn.Module) -> dict[MoERunner, GateSite]:
    """Find each of the model's runners, and where its gate lives."""
    places = defaultdict(list)
    for parent in model.modules():
        for name, child in parent._modules.items():
            places[id(child)].append((parent, name))
    return {each: GateSite.find(each, places) for each in model.modules() if isinstance(each, MoERunner)}


@dataclass
class Adoption:
    """The taking over of one model's layers."""

    model: torch.nn.Module
    state: state.ModelState
    sites: dict[MoERunner, GateSite]
    config: VllmConfig
    required: bool
    may_capture: bool  # false inside sleep mode's memory pool
    draft: bool

    def run(self) -> None:
        start = time.monotonic()
        platform = self._platform()
        backend = platform.choose_backend(settings.backend())
        guard = Guard(platform, self._serving(timed=self.may_capture and platform.can_time()))
        for runner in self.sites:
            runner._moe_plugin = None
        with set_current_vllm_config(self.config):
            judged = self._judge(guard, backend)
            self._stop_if_need_be([each.plan for each in judged])
            for record, each in {each.record: each for each in judged}.items():
                if record and each.subject:
                    guard.warm_up(record, each.subject, each.plan)
        for (runner, site), each in zip(self.sites.items(), judged, strict=True):
            if isinstance(runner, PluginRunner):
                runner._moe_plugin = _adopted(site, each, platform, guard.serving.most_tokens)

        plans = [each.plan for each in judged]
        layers = [runner._moe_plugin for runner in self.sites if runner._moe_plugin]
        notes = [line for layer in layers if isinstance(layer, WholeLayer) for line in layer.block.account()]
        seconds = time.monotonic() - start if guard.trials else None
        self._mark_compile_cache(plans)
        self.state.report = Report(plans, backend, platform.profile.name, seconds, self.draft, notes)
        if self.state.pool is not None:
            pooled = [layer.prepared for layer in layers if layer.prepared.record.offloaded]
            _start_pool(self.state.pool, pooled, platform.can_time())

    def _platform(self) -> Platform:
        device = torch.device(self.config.device_config.device_type)
        eager = self.config.model_config is not None and self.config.model_config.enforce_eager
        platform = platform_on(device, settings.backend(), eager)
        if settings.reencodes() and not platform.reencodes:
            raise PluginError(f"moe plugin: {settings.REENCODE} is fp8, which is only for Gaudi; unset it")
        return platform

    def _serving(self, timed: bool) -> Serving:
        # A range counts the rows that arrive after dispatch.
        parallel = self.config.parallel_config
        senders = parallel.data_parallel_size * parallel.prefill_context_parallel_size
        compilation = self.config.compilation_config
        has_graphs = compilation.cudagraph_mode not in (None, CUDAGraphMode.NONE)
        graphed_tokens = (compilation.max_cudagraph_capture_size or 0) if has_graphs else 0
        most_tokens = self.config.scheduler_config.max_num_batched_tokens
        return Serving(most_tokens * senders, graphed_tokens * senders, timed)

    def _judge(self, guard: Guard, backend: str) -> list[Judged]:
        platform = guard.platform
        # Made inside sleep mode's memory pool, a fused block's counts would not survive a deep sleep.
        fuses = self.may_capture
        layers = [judging.read(site, self.config, platform, backend, fuses) for site in self.sites.values()]
        layers = judging.judge_all(
            list(self.sites), layers, guard, has_fused_adapters(self.model, self.config)
        )
        judged = []
        for runner, each, agreed in zip(self.sites, layers, judging.agree(layers, self.config), strict=True):
            if each.record:
                guard.store(each.record, agreed)
            judged.append(each._replace(plan=_handed_over(runner, each._replace(plan=agreed), platform)))
        return judged

    def _stop_if_need_be(self, plans: list[Plan]) -> None:
        is_asked_for = self.required or settings.is_forced()
        for runner, plan in zip(self.sites, plans, strict=True):
            objection = plan.objection
            if objection and (objection.no_fallback or (objection.wrong and is_asked_for)):
                way_out = _way_out(runner, objection)
                raise PluginError(f"moe plugin: {runner.layer_name}: {objection.reason}. {way_out}")
        spans = [span for plan in plans for span in plan.spans]
        if self.required and not any(span.kernels or span.by_choice for span in spans):
            raise PluginError(
                f"moe plugin: --plugins moe was given, but no layer can use it: {spans[0].reason}. "
                "Drop the flag to serve with vLLM's own kernels."
            )

    def _mark_compile_cache(self, plans: list[Plan]) -> None:
        """vLLM keys its compiled graphs by its config, and another plan traces to another graph."""
        outline = [
            len(self.state.pool.layers) if self.state.pool else 0,
            [site.owned for site in self.sites.values()],
            [[(span.last, span.kernels[:1]) for span in plan.spans] for plan in plans],
        ]
        # A multimodal model's language model is compiled under a copy of the config.
        configs = [self.config, *(vars(module).get("vllm_config") for module in self.model.modules())]
        extras = [each.additional_config for each in configs if isinstance(each, VllmConfig)]
        for extra in {id(each): each for each in extras}.values():
            if isinstance(extra, dict):
                marked = repr([extra.get("moe_plugin_plan"), outline])
                extra["moe_plugin_plan"] = hashlib.sha256(marked.encode()).hexdigest()[:16]
            else:
                logger.warning("moe plugin: additional_config is no dict, so compiled graphs are not cached")
                os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"


def _handed_over(runner: MoERunner, judged: Judged, platform: Platform) -> Plan:
    """Leave the layer as whoever will run it needs it. One that upstream gets wrong cannot be left to it."""
    layer = runner.routed_experts
    plan = platform.custody.hand_over(layer, judged.subject.source if judged.subject else None, judged.plan)
    objection = plan.objection
    if objection is None or objection.no_fallback or plan.backend or not platform.dispatches_itself:
        return plan
    config = runner.moe_config
    needs_router = fault_in_routing(layer) or config.dp_size > 1 or config.is_sequence_parallel
    if needs_router and install_router(runner, platform):
        plan = Plan.left(f"{objection.reason}; the plugin's router chooses", by_choice=not objection.wrong)
    return Plan.left(objection.reason, no_fallback=True) if known_fault(layer) else plan


def _adopted(site: GateSite, judged: Judged, platform: Platform, most_tokens: int) -> AdoptedLayer:
    """Bind the layer's kernels, and return its runner's way into them."""
    runner = site.runner
    plan, record, subject = judged
    if not (plan.backend and record and subject):
        return AdoptedLayer(runner, site, plan, None, platform.inlines_everything)
    kernels = platform.prepare(record, subject.source, plan.for_serving(record.work, platform.profile))
    kernels.bind()
    layer: AdoptedLayer
    if isinstance(subject.surroundings, WholeBlock):
        layer = WholeLayer(runner, subject.surroundings, plan, kernels)
        is_fused = any(span.kernels[0].fused for span in kernels.plan.spans)
        if is_fused and record.block and record.block.gate_dtype:
            site.take_from_block()
    else:
        layer = AdoptedLayer(runner, site, plan, kernels, platform.inlines_everything)
    if layer.dispatched:
        layer.join_vllms_dispatch()
    left = [min(span.last, most_tokens) for span in plan.spans if not span.kernels]
    if left and plan.at(most_tokens).kernels and not platform.inlines_everything:
        assert isinstance(subject.rival, Upstream)
        layer.reserve = functools.partial(subject.rival.reserve, record, left)
    return layer


def _start_pool(pool: Pool, layers: list[PreparedLayer], timed: bool) -> None:
    """Decide who handles the pool's misses, and empty it: random tokens say nothing of real ones."""
    mailbox = pool.mailbox
    if mailbox is not None:
        if any(each.plan.backend != "triton" for each in layers):
            raise PluginError(
                f"moe plugin: {settings.MISSES} is cpu, which needs the triton back end; drop one"
            )
        verdict = misses.race(
            pool, mailbox, [(each.run_experts, each.record.shape) for each in layers], timed
        )
        if verdict.most_tokens:
            message = "moe plugin: the CPU computes the misses of up to %d tokens, on %d threads: %s"
            logger.info(message, verdict.most_tokens, mailbox.threads, verdict.account)
        else:
            logger.warning("moe plugin: misses are copied: %s", verdict.account)
            mailbox.stop()
            pool.mailbox = None
    pool.clear()
    pool.forget_counts()


def _refuse_dense_model(vllm_config: VllmConfig) -> None:
    config = vllm_config.model_config
    # A pipeline stage may hold only the dense layers.
    if vllm_config.parallel_config.pipeline_parallel_size == 1 or not config.is_moe:
        raise PluginError(
            f"moe plugin: --plugins moe was given, but {config.model} has none of vLLM's MoE layers; "
            "drop the flag"
        )


def _way_out(runner: MoERunner, objection: Span) -> str:
    fault = known_fault(runner.routed_experts)
    if objection.no_fallback and fault:
        return f"It cannot be left to vLLM, since {fault}; avoid that cause, or use another device."
    if objection.no_fallback:
        return "vLLM cannot run this layer here either; use another checkpoint or device."
    return (
        f"Drop --plugins moe and {settings.BACKEND} to leave the layer to vLLM, "
        "and report the output of `vllm-moe check MODEL --json`."
    )
