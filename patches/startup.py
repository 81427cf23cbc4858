"""Applied on every platform: the settings, the flag, and a look at each model once it has loaded."""

import functools
import os
import sys
from typing import Any

from .. import settings
from . import late
from .record import Group, Hook, Patch

PATCHES = Group(
    "On every platform",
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


@PATCHES.around(
    "vllm.engine.arg_utils:EngineArgs.add_cli_args",
    reason="Adds `--plugins`",
    remove_when="vLLM has such a flag",
)
def _add_flag(upstream: Hook, parser: Any) -> Any:
    parser = upstream(parser)
    parser.add_argument(
        "--plugins",
        action="append",
        choices=["moe"],
        help="Stop start-up if this plugin cannot be active. Other plugins are not affected.",
    )
    return parser


@PATCHES.around(
    "vllm.engine.arg_utils:EngineArgs.from_cli_args",
    reason="Carries `--plugins` to the workers, in `additional_config`",
    remove_when="vLLM has such a flag",
)
def _carry_flag(upstream: Hook, cls: type, args: Any) -> Any:
    engine_args = upstream(cls, args)
    if getattr(args, "plugins", None):
        if settings.backend() == "off":
            raise settings.PluginError(f"--plugins moe was given, but {settings.BACKEND} is off; drop one")
        engine_args.additional_config = {**engine_args.additional_config, "plugins": args.plugins}
    return engine_args


@PATCHES.around(
    "vllm.engine.arg_utils:EngineArgs.create_engine_config",
    reason="Refuses options that rule out offloading, before any worker starts, and turns the metrics on",
    remove_when="vLLM shows plugins its config",
)
def _see_config(upstream: Hook, self: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.platforms import current_platform

    from ..runners import acts_unasked
    from . import apply

    config = upstream(self, *args, **kwargs)
    if settings.offloads():
        from ..integrations.vllm.offload import check_options

        check_options(config)
    acts = settings.is_flagged(config.additional_config) or acts_unasked(current_platform)
    if acts and config.model_config.is_moe and (problem := apply(["metrics"])):
        settings.logger.warning("moe plugin: no metrics: %s", problem)
    return config


def _report(worker: Any) -> dict[str, Any]:
    from ..integrations.vllm.report import worker_report

    return worker_report(worker)


PATCHES.append(
    Patch(
        "vllm.v1.worker.worker_base:WorkerBase.moe_plugin_report",
        "What `collective_rpc` calls for the metrics and for `vllm_moe_plugin.report`",
        "vLLM lets several plugins extend its workers",
        lambda _: _report,
    )
)


@PATCHES.around(
    "vllm.v1.worker.worker_base:WorkerBase.__init__",
    reason="Applies sleep mode's patch, only in the workers that need it",
    remove_when="vLLM calls plugins after loading a model",
)
def _see_worker(upstream: Hook, self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    from . import apply

    upstream(self, vllm_config, *args, **kwargs)
    pooled = late.loads_in_a_pool(vllm_config) and "vllm.v1.worker.gpu_worker" in sys.modules
    if pooled and (problem := apply(["sleep"])):
        settings.logger.warning("moe plugin: nothing is timed in sleep mode: %s", problem)


@PATCHES.around(
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.__init__",
    reason="Plans the layers after any loader has finished, including those that override `load_model`",
    remove_when="vLLM calls plugins after loading a model",
)
def _after_loading(upstream: Hook, self: Any, load_config: Any, *args: Any, **kwargs: Any) -> None:
    upstream(self, load_config, *args, **kwargs)
    self.load_model = functools.partial(_load_and_adopt, self)


def _load_and_adopt(loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.platforms import current_platform

    from ..runners import acts_unasked, at_home
    from . import LOADING, apply

    load = functools.partial(type(loader).load_model, loader, vllm_config, model_config, *args, **kwargs)
    flagged = settings.is_flagged(vllm_config.additional_config)
    if not (flagged or acts_unasked(current_platform) or settings.offloads()):
        return load()
    home = at_home(current_platform)
    later = [home.late_adoption] if home and home.late_adoption else []
    # Where the plugin is not at home, the flag is first seen here.
    in_worker = ["worker"] if "vllm.v1.worker.gpu_worker" in sys.modules else []
    if problem := apply([*LOADING, *in_worker, *later]):
        if flagged or settings.is_asked_for():
            raise settings.PluginError(f"moe plugin: asked for, but it cannot act: {problem}")
        settings.logger.warning("moe plugin: inactive: %s", problem)
        return load()
    from ..integrations.vllm import loading
    from ..integrations.vllm.adopt import adoption

    draft = _is_draft(vllm_config, model_config)
    model = loading.load(loader, vllm_config, load, offloaded=settings.offloads() and not draft)
    waits = bool(later or late.in_memory_pool)
    may_capture = waits or not late.loads_in_a_pool(vllm_config)
    adopt = adoption(model, vllm_config, flagged and not draft, may_capture, draft)
    if waits:
        late.waiting.append(adopt)
    else:
        adopt()
    return model


def _is_draft(vllm_config: Any, model_config: Any) -> bool:
    """EAGLE's draft is loaded under the target's config; a standalone one, under a config of its own."""
    speculation = vllm_config.speculative_config
    standalone = speculation is not None and model_config is speculation.draft_model_config
    # With n-gram speculation, the target is its own "draft".
    standalone = standalone and model_config is not speculation.target_model_config
    return standalone or model_config is not vllm_config.model_config
