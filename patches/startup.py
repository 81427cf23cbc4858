"""Applied on every platform: the settings, the flag, and a look at each model once it has loaded."""

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from .. import settings
from . import host, late
from .record import Group, Hook, Patch

if TYPE_CHECKING:
    import argparse

    import torch
    from vllm import EngineArgs
    from vllm.config import LoadConfig, ModelConfig, VllmConfig
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.v1.worker.worker_base import WorkerBase

SETTINGS = Group(
    "On every platform, for the settings",
    *(
        Patch(
            f"vllm.envs:environment_variables.{name}",
            "vLLM warns of, or refuses, `VLLM_*` names that it does not know",
            "vLLM lets plugins declare settings",
            lambda _, name=name: functools.partial(os.getenv, name),  # type: ignore[misc]
        )
        for name in (
            settings.BACKEND,
            settings.HOST,
            settings.CACHE,
            settings.RESIDENT,
            settings.MISSES,
            settings.REENCODE,
        )
    ),
)
FLAG = Group("On every platform, for `--plugins moe`")
CONFIG = Group("On every platform, before any worker starts")
REPORT = Group("On every platform, for reports")
WORKER = Group("On every platform, as a worker starts")
LOADER = Group("On every platform, as a model is loaded")


@FLAG.around(
    "vllm.engine.arg_utils:EngineArgs.add_cli_args",
    reason="Adds `--plugins`",
    remove_when="vLLM has such a flag",
)
def _add_flag(upstream: Hook, parser: "argparse.ArgumentParser") -> "argparse.ArgumentParser":
    parser = upstream(parser)
    parser.add_argument(
        "--plugins",
        action="append",
        choices=["moe"],
        help="Stop start-up if this plugin cannot be active. Other plugins are not affected.",
    )
    return parser


@FLAG.around(
    "vllm.engine.arg_utils:EngineArgs.from_cli_args",
    reason="Carries `--plugins` to the workers, in `additional_config`",
    remove_when="vLLM has such a flag",
)
def _carry_flag(upstream: Hook, cls: type, args: "argparse.Namespace") -> "EngineArgs":
    engine_args = upstream(cls, args)
    if getattr(args, "plugins", None):
        if settings.backend() == "off":
            raise settings.PluginError(f"--plugins moe was given, but {settings.BACKEND} is off; drop one")
        engine_args.additional_config = {**engine_args.additional_config, "plugins": args.plugins}
    return engine_args


@CONFIG.around(
    "vllm.engine.arg_utils:EngineArgs.create_engine_config",
    reason="Refuses options that rule out offloading or `--plugins moe`, and turns the metrics on",
    remove_when="vLLM shows plugins its config",
)
def _see_config(upstream: Hook, self: "EngineArgs", *args: Any, **kwargs: Any) -> "VllmConfig":
    from vllm.platforms import current_platform

    from ..runners import is_active_by_default
    from . import apply_each

    config = upstream(self, *args, **kwargs)
    if settings.offloads():
        from ..integrations.vllm.loading.offload import check_options

        check_options(config)
    flagged = settings.is_flagged(config.additional_config)
    if flagged and config.model_config.is_moe:
        _check_flag(config)
    if (flagged or is_active_by_default(current_platform)) and config.model_config.is_moe:
        apply_each(["metrics"])
    return config


def _check_flag(config: "VllmConfig") -> None:
    """Stop now, and not after loading, if the arguments leave every layer to vLLM."""
    from vllm.platforms import current_platform

    from ..integrations.vllm.upstream.features import mode_of, obstacle
    from ..integrations.vllm.upstream.layer import options_of_engine
    from ..runners import platform_class_for

    ours = platform_class_for(current_platform)
    options = options_of_engine(config)
    if ours and ours.dispatches_itself and options.dispatches:
        return  # the plugin's router may still serve
    found = obstacle(mode_of(options, platform_dispatches_itself=False), options)
    if found:
        raise settings.PluginError(
            f"moe plugin: --plugins moe was given, but no layer can use it: {found.reason}. "
            f"Either {found.way_out}, or drop the flag to serve with vLLM's own kernels."
        )


def _report(worker: "WorkerBase") -> dict[str, object]:
    from ..integrations.vllm.state import worker_report

    return worker_report(worker)


REPORT.append(
    Patch(
        "vllm.v1.worker.worker_base:WorkerBase.moe_plugin_report",
        "What `collective_rpc` calls for the metrics and for `vllm_moe_plugin.report`",
        "vLLM lets several plugins extend its workers",
        lambda _: _report,
    )
)


@WORKER.around(
    "vllm.v1.worker.worker_base:WorkerBase.__init__",
    reason="Applies the patches of sleep mode and CPU mode, only in the workers that need them",
    remove_when="vLLM calls plugins after loading a model",
)
def _see_worker(
    upstream: Hook, self: "WorkerBase", vllm_config: "VllmConfig", *args: Any, **kwargs: Any
) -> None:
    from . import apply_each

    upstream(self, vllm_config, *args, **kwargs)
    pooled = late.loads_in_a_pool(vllm_config) and "vllm.v1.worker.gpu_worker" in sys.modules
    if pooled:
        apply_each(["timing in sleep mode"])
    if settings.host():
        apply_each(host.IN_WORKERS)


@LOADER.around(
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.__init__",
    reason="Plans the layers after any loader has finished, including those that override `load_model`",
    remove_when="vLLM calls plugins after loading a model",
)
def _after_loading(
    upstream: Hook, self: "BaseModelLoader", load_config: "LoadConfig", *args: Any, **kwargs: Any
) -> None:
    upstream(self, load_config, *args, **kwargs)
    self.load_model = functools.partial(_load_and_adopt, self)


def _load_and_adopt(
    loader: "BaseModelLoader",
    vllm_config: "VllmConfig",
    model_config: "ModelConfig",
    *args: Any,
    **kwargs: Any,
) -> "torch.nn.Module":
    from vllm.platforms import current_platform

    from ..runners import is_active_by_default, platform_class_for
    from . import apply_for_loading

    load = functools.partial(type(loader).load_model, loader, vllm_config, model_config, *args, **kwargs)
    flagged = settings.is_flagged(vllm_config.additional_config)
    if not (flagged or is_active_by_default(current_platform) or settings.offloads()):
        if settings.host():  # where vLLM has no kernel of its own to load a layer for
            apply_for_loading()
        return load()
    ours = platform_class_for(current_platform)
    later = [ours.late_adoption] if ours and ours.late_adoption else []
    # On a platform that is not one of ours, the flag is first seen here.
    problem = apply_for_loading(later)
    if problem:
        if flagged or settings.is_asked_for():
            raise settings.PluginError(f"moe plugin: asked for, but it cannot act: {problem}")
        settings.logger.warning("moe plugin: inactive: %s", problem)
        return load()
    from ..integrations.vllm import state
    from ..integrations.vllm.loading import hooks
    from ..integrations.vllm.startup import adoption

    draft = _is_draft(vllm_config, model_config)
    model, pool = hooks.load(loader, vllm_config, load, offloaded=settings.offloads() and not draft)
    if pool is not None:
        state.attach(model, pool)
    waits = bool(later or late.in_memory_pool)
    may_capture = waits or not late.loads_in_a_pool(vllm_config)
    adopt = adoption(model, vllm_config, flagged and not draft, may_capture, draft)
    if waits:
        late.waiting.append(adopt)
    else:
        adopt()
    return model


def _is_draft(vllm_config: "VllmConfig", model_config: "ModelConfig") -> bool:
    """Whether the model that is loading is a draft.

    EAGLE's draft is loaded under the target's config; a standalone one, under a config of its own.
    """
    speculation = vllm_config.speculative_config
    standalone = speculation is not None and model_config is speculation.draft_model_config
    # With n-gram speculation, the target is its own "draft".
    standalone = standalone and model_config is not speculation.target_model_config
    return standalone or model_config is not vllm_config.model_config
