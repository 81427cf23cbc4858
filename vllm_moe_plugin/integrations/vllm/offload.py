"""Load a model with its experts in host memory, and a pool of the hot ones on the card.

Each layer gives its tables back as soon as it is built. Once the whole model stands, and before any weight is
read, its needs are known: it is refused, or built again as usual if it fits, or given its host memory.
"""

import contextlib
import functools
import gc
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import psutil
import torch
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.utils import cpu_resource_utils, torch_utils

from ... import settings
from ...ops.checks import Unsupported
from ...ops.measure import misses
from ...ops.offload import Pool
from ...ops.offload.mailbox import worker_threads
from ...plan.layer import PreparedLayer
from ...plan.memory import Budget, gib
from ...plan.platform import Platform
from ...runners import at_home
from ...settings import RESIDENT, PluginError
from .budget import budget_of, runners_of, table_bytes, tables_of
from .describe import experts_of
from .features import Way, obstacle
from .methods import row_of
from .owning import built_plain, left_as_loaded

POOL = "_moe_plugin_pool"  # where a model keeps it
GGUF_FORMAT = "moe_gguf"  # only its loader knows how large the experts are, so it makes room for them itself
loading: "Loading | None" = None


def refusal(reason: str) -> PluginError:
    return PluginError(f"moe plugin: {RESIDENT} is {settings.resident()}, but {reason}")


def check_options(vllm_config: Any, platform: type[Platform] | None = None) -> None:
    if settings.backend() == "off":
        raise refusal(f"{settings.BACKEND} is off; drop one")
    if (home := platform or at_home(current_platform)) and not home.offloads:
        raise refusal("this device cannot read host memory; use more ranks")
    _check_features(engine=vllm_config)


def _check_features(**subject: Any) -> None:
    if found := obstacle(Way.OFFLOADED, **subject):
        raise refusal(f"{found.reason}; {found.way_out}")


class _Fits(Exception):
    pass


def load(loader: Any, vllm_config: Any, load_model: Callable[[], Any]) -> Any:
    check_options(vllm_config)
    if (
        type(loader).load_model is not BaseModelLoader.load_model
        and vllm_config.load_config.load_format != "gguf"
    ):
        raise refusal(
            f"--load-format is {vllm_config.load_config.load_format}, which places the weights; drop it"
        )
    compilation, own = vllm_config.compilation_config, Loading(vllm_config)
    known = dict(compilation.static_forward_context), list(compilation.static_all_moe_layers)
    with own, contextlib.suppress(_Fits):
        return own.finish(load_model())
    # vLLM refuses a layer's name that it has seen.
    compilation.static_forward_context.clear()
    compilation.static_forward_context.update(known[0])
    compilation.static_all_moe_layers[:] = known[1]
    settings.logger.info("moe plugin: 100%% of the experts are resident: %s", own.budget)
    own.tables.clear()
    gc.collect()  # the first build, whose other weights are on the card
    return load_model()


def card_bytes(device: torch.device) -> int:
    """Less what other programs hold, such as a desktop."""
    if device.type != "cuda":
        return psutil.virtual_memory().total
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def _free_host_bytes() -> int:
    """Within a container's limit, where vLLM can read it."""
    return getattr(cpu_resource_utils, "get_available_memory", lambda: psutil.virtual_memory().available)()


class Loading:
    def __init__(self, vllm_config: Any) -> None:
        self.config, self.share = vllm_config, 0.0
        self.device = torch.empty(0, device=vllm_config.device_config.device_type).device
        self.tables: dict[Any, list[torch.Tensor]] = {}
        self.budget: Budget | None = None

    def __enter__(self) -> None:
        global loading
        loading = self

    def __exit__(self, *_: object) -> None:
        global loading
        loading = None

    def method_for(self, layer: Any, build: Callable[[], Any]) -> Any:
        _check_features(experts=layer)
        method = built_plain(build)
        try:
            online = row_of(method).online
        except Unsupported as error:
            online = "Online" in type(method).__name__
            if not online:
                raise refusal(f"{error}; use another checkpoint") from error
        if online:
            raise refusal("the experts would be quantised as they load; use a checkpoint that already is")
        method = left_as_loaded(method, owned=True)
        method.create_weights = functools.partial(self._create_and_give_back, method.create_weights)
        return method

    def _create_and_give_back(self, create: Callable[..., None], layer: Any, **sizes: Any) -> None:
        create(layer=layer, **sizes)
        layer.home_of_tables = self.in_host_memory
        self.tables[layer] = tables_of(layer)
        for table in self.tables[layer]:
            table.data = _first(table).clone().expand(table.shape)  # vLLM counts on zeros in any padding

    def in_host_memory(self, table: torch.Tensor) -> torch.Tensor:
        """Typed as the card's, so that vLLM leaves it there. From pageable memory, it pins the exact size."""
        return (
            torch_utils.get_accelerator_view_from_cpu_tensor(table.cpu())
            if self.device.type == "cuda"
            else table
        )

    def make_room(
        self, model: torch.nn.Module, unbuilt: Mapping[Any, int] | None = None, others: int = 0
    ) -> None:
        """`unbuilt` and `others` are bytes of layers and other weights that the loader has yet to make."""
        runners = runners_of(model)
        for runner in runners:
            _check_features(runner=runner)
        sizes = unbuilt or {layer: table_bytes(layer) for layer in self.tables}
        if not sizes and self.config.parallel_config.pipeline_parallel_size == 1:
            raise refusal(f"{self.config.model_config.model} has none of vLLM's MoE layers; unset it")
        self.budget = budget = budget_of(
            model, self.config, card_bytes(self.device), [*sizes.values()], others
        )
        # One decision for all ranks, and none takes memory before all have seen what is free.
        free, group, host = _free_host_bytes(), get_world_group(), socket.gethostname()
        ranks = [(host, budget)] * group.world_size
        if group.world_size > 1:
            torch.distributed.all_gather_object(ranks, (host, budget), group=group.cpu_group)
        if not sizes or (settings.resident() == "auto" and all(each.fits for _, each in ranks)):
            for module in model.modules():
                if isinstance(module, TorchCompileWithNoGuardsWrapper):
                    module.cleanup()  # or its bytecode hook would hold this build
            raise _Fits
        integrated = self.device.type == "cuda" and bool(
            torch.cuda.get_device_properties(self.device).is_integrated
        )
        here = [each for name, each in ranks if name == host]
        if settings.resident() == "auto":  # a share that the user gave is of all the layers
            self.budget = budget = split(budget, runners, free, len(here), integrated)
        self.share, self.ranks_here = share_of(budget, runners, settings.resident()), len(here)
        needed = sum(replace(each, whole=budget.whole).host_bytes(self.share, integrated) for each in here)
        check_host_memory(
            needed, free, "the experts and the card, which shares it," if integrated else "the experts"
        )
        for layer in list(sizes)[: budget.whole]:
            del layer.home_of_tables
        for layer, tables in self.tables.items():
            for table in tables:
                if hasattr(layer, "home_of_tables"):
                    table.data = self.in_host_memory(_first(table).cpu().expand(table.shape).contiguous())
                else:
                    table.data = table.data.contiguous()

    def finish(self, model: Any) -> Any:
        if self.budget is None:
            raise refusal("this loader does not show the plugin its model; use the model's safetensors")
        runners, layers = (
            [each for each in runners_of(model) if hasattr(each.routed_experts, "home_of_tables")],
            [],
        )
        for runner in runners:
            try:
                layers.append(experts_of(runner.routed_experts))
            except Unsupported as error:
                raise refusal(f"the plugin cannot run {runner.layer_name}: {error}. Unset it") from error
        pool = Pool(
            layers, round(self.share * sum(each.matrices[1].shape[0] for each in layers)), self.device
        )
        for runner, cached in zip(runners, pool.layers, strict=True):
            runner.routed_experts.cached_layer = cached
        vars(model)[POOL], load_weights = pool, model.load_weights

        @functools.wraps(load_weights)
        def load_and_forget(*args: Any, **kwargs: Any) -> Any:
            pool.clear()
            return load_weights(*args, **kwargs)

        model.load_weights = load_and_forget
        settings.logger.info(
            "moe plugin: %.1f%% of the experts are resident: %d of %d, in %s; all take %s of host memory",
            *(
                100 * pool.entries / pool.total,
                pool.entries,
                pool.total,
                gib(pool.nbytes),
                gib(self.budget.pooled),
            ),
        )
        if self.budget.whole:
            settings.logger.info("moe plugin: %d more layers are on the card alone", self.budget.whole)
        if settings.misses() == "cpu":
            try:
                pool.compute_misses_on_cpu(worker_threads(self.ranks_here)).most_tokens = 0  # until its race
            except Unsupported as error:
                settings.logger.warning("moe plugin: misses are copied, because %s", error)
        return model


def split(budget: Budget, runners: list[Any], free: int, ranks: int, integrated: bool = False) -> Budget:
    config = runners[0].moe_config
    return budget.within(free, ranks, config.experts_per_token / config.num_local_experts, integrated)


def check_host_memory(needed: int, free: int, what: str) -> None:
    if needed > free:
        way_out = "free some, or use a smaller format"
        raise refusal(f"{what} need {gib(needed)} of host memory, and {gib(free)} is free; {way_out}")


def share_of(budget: Budget, runners: list[Any], asked: float | str) -> float:
    total = sum(each.moe_config.num_local_experts for each in runners[budget.whole :])
    chosen = runners[0].moe_config.experts_per_token
    share = min(1.0, budget.share) if isinstance(asked, str) else asked
    if budget.share * total < chosen:
        raise refusal(f"the card has no room for a pool: {budget}. Lower --max-model-len, or use more ranks")
    if share > budget.share:
        raise refusal(f"at most {budget.share} fits: {budget}. Use auto, or lower --max-model-len")
    if round(share * total) < chosen:
        raise refusal(
            f"that is {round(share * total)} of {total} experts, and a token needs {chosen} in a layer; "
            f"use at least {chosen / total:.2g}"
        )
    return share


def race_misses(pool: Pool, layers: list[PreparedLayer], timed: bool) -> None:
    assert pool.mailbox is not None
    if any(each.plan.backend != "triton" for each in layers):
        raise PluginError(f"moe plugin: {settings.MISSES} is cpu, which needs the triton back end; drop one")
    outcome = misses.race(
        pool, pool.mailbox, [(each.run_experts, each.record.shape) for each in layers], timed
    )
    if outcome.most_tokens:
        settings.logger.info(
            "moe plugin: the CPU computes the misses of up to %d tokens, on %d threads: %s",
            *(outcome.most_tokens, pool.mailbox.threads, outcome.account),
        )
    else:
        settings.logger.warning("moe plugin: misses are copied: %s", outcome.account)
        pool.mailbox.stop()
        pool.mailbox = None


def pool_of(model: torch.nn.Module) -> Pool | None:
    return vars(model).get(POOL)


def _first(table: torch.Tensor) -> torch.Tensor:
    return table.data[(0,) * table.dim()]
