"""Load a model with its experts in host memory, and a pool of the hot ones on the card.

Each layer gives its tables back as soon as it is built. Once the whole model stands, and before any weight is
read, its needs are known: it is refused, or built again as usual if it fits, or given its host memory.
"""

import contextlib
import gc
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace

import psutil
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_world_group
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.utils import cpu_resource_utils, torch_utils

from .... import settings
from ....ops.checks import Unsupported
from ....ops.offload import Pool
from ....ops.offload.mailbox import worker_threads
from ....plan.memory import Budget, gib
from ....plan.platform import Platform
from ....runners import platform_class_for
from ....settings import logger
from ..upstream.describe import experts_of
from ..upstream.features import Mode, obstacle
from ..upstream.layer import Options, options_of_engine, options_of_experts, options_of_runner
from ..upstream.methods import entry_for
from .budget import CardMemory, Sized, budget_of, runners_of, table_bytes, tables_of
from .owning import Build, built_plain, left_as_loaded
from .room import Refusal, check_host_memory, share_of, split
from .sizing import KnownLayers, build_draft, draft_config_of, release_hooks

GGUF_FORMAT = "moe_gguf"  # only its loader knows how large the experts are, so it makes room for them itself
loading: "Loading | None" = None  # while a model is built for offloading


def check_options(vllm_config: VllmConfig, platform: type[Platform] | None = None) -> None:
    """Refuse what the arguments alone show to rule out offloading."""
    if settings.backend() == "off":
        raise Refusal(f"{settings.BACKEND} is off; drop one")
    platform = platform or platform_class_for(current_platform)
    if platform and not platform.offloads:
        raise Refusal("this device cannot read host memory; use more ranks")
    _check_features(lambda: options_of_engine(vllm_config))


def _check_features(read: Callable[[], Options]) -> None:
    try:
        found = obstacle(Mode.OFFLOADED, read())
    except Unsupported as error:
        raise Refusal(f"{error}; unset it") from error
    if found:
        raise Refusal(f"{found.reason}; {found.way_out}")


class _Fits(Exception):
    """Ends the first build of a model that needs no offloading."""


def load(
    loader: BaseModelLoader, vllm_config: VllmConfig, load_model: Callable[[], torch.nn.Module]
) -> tuple[torch.nn.Module, Pool | None]:
    """Load a model for offloading. It has no pool if it turns out to fit."""
    check_options(vllm_config)
    load_format = vllm_config.load_config.load_format
    if type(loader).load_model is not BaseModelLoader.load_model and load_format != GGUF_FORMAT:
        raise Refusal(f"--load-format is {load_format}, which places the weights; drop it")
    known = KnownLayers(vllm_config)
    own = Loading(vllm_config)
    with own, contextlib.suppress(_Fits):
        model = load_model()
        pool = own.make_pool(model)
        _follow_sleep(loader, pool)
        return model, pool

    known.forget_later_ones()
    logger.info("moe plugin: 100%% of the experts are resident: %s", own.budget)
    own.tables.clear()
    gc.collect()  # the first build, whose other weights are on the card
    return load_model(), None


def _follow_sleep(loader: BaseModelLoader, pool: Pool) -> None:
    """From 0.35, vLLM tells a model's loader when its weights sleep and wake."""
    kind = type(loader)

    def on_sleep(level: int) -> None:
        pool.sleep()
        kind.on_sleep(loader, level)

    def on_wake_up(tags: list[str] | None) -> None:
        kind.on_wake_up(loader, tags)
        wake(pool, tags)

    loader.on_sleep = on_sleep
    loader.on_wake_up = on_wake_up


def wake(pool: Pool, tags: list[str] | None) -> None:
    if tags is None or "weights" in tags:
        pool.wake()


def _card_memory(device: torch.device) -> CardMemory:
    if device.type != "cuda":
        total = psutil.virtual_memory().total
        return CardMemory(total, available=total)
    free, total = torch.cuda.mem_get_info(device)
    return CardMemory(total, available=free + torch.cuda.memory_reserved(device))


def _free_host_bytes() -> int:
    if hasattr(cpu_resource_utils, "get_available_memory"):  # it knows a container's limit
        return cpu_resource_utils.get_available_memory()
    return psutil.virtual_memory().available


class Loading:
    """One build of a model for offloading. Its layers find it as `loading`, inside its `with`."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self.config = vllm_config
        self.device = torch.empty(0, device=vllm_config.device_config.device_type).device
        self.tables: dict[RoutedExperts, list[torch.Tensor]] = {}
        self.budget: Budget | None = None
        self.share = 0.0
        self.ranks_here = 1

    def __enter__(self) -> None:
        global loading
        loading = self

    def __exit__(self, *_: object) -> None:
        global loading
        loading = None

    def method_for(self, layer: RoutedExperts, build: Build) -> FusedMoEMethodBase:
        _check_features(lambda: options_of_experts(layer))
        method = built_plain(build)
        if method.uses_meta_device:
            raise Refusal("the experts would be quantised as they load; use a checkpoint that already is")
        try:
            entry_for(method)
        except Unsupported as error:
            raise Refusal(f"{error}; use another checkpoint") from error
        return left_as_loaded(method, owned=True)

    def give_back_tables(self, layer: RoutedExperts) -> None:
        """Free a new layer's tables. Each keeps its shape and its first value, since vLLM counts on zeros."""
        layer.home_of_tables = self.in_host_memory
        self.tables[layer] = tables_of(layer)
        for table in self.tables[layer]:
            table.data = _first(table).clone().expand(table.shape)

    def in_host_memory(self, table: torch.Tensor) -> torch.Tensor:
        """Move a table to pinned memory of its exact size. It is typed as the card's, so vLLM leaves it."""
        if self.device.type != "cuda":
            return table
        return torch_utils.get_accelerator_view_from_cpu_tensor(table.cpu())

    def make_room(
        self, model: torch.nn.Module, unbuilt: Mapping[RoutedExperts, int] | None = None, others: int = 0
    ) -> None:
        """Decide where the experts go, and give them their memory.

        `unbuilt` and `others` are the bytes of layers and of other weights that the loader has yet to make.
        """
        runners = runners_of(model)
        for runner in runners:
            _check_features(lambda: options_of_runner(runner))  # noqa: B023
        sizes = unbuilt or {layer: table_bytes(layer) for layer in self.tables}
        if not sizes and self.config.parallel_config.pipeline_parallel_size == 1:
            raise Refusal(f"{self.config.model_config.model} has none of vLLM's MoE layers; unset it")
        budget = self._budget_of(Sized(model, others), list(sizes.values()))
        self.budget = budget

        free = _free_host_bytes()  # before any rank has taken some
        everywhere, here = _budgets_of_ranks(budget)
        is_auto = settings.resident() == "auto"
        if not sizes or (is_auto and all(each.fits for each in everywhere)):
            release_hooks(model)
            raise _Fits

        integrated = self._is_integrated()
        if is_auto:  # a share that the user gave is of all the layers
            budget = split(budget, runners, free, len(here), integrated)
        self.budget = budget
        self.share = share_of(budget, runners, settings.resident())
        self.ranks_here = len(here)
        needed = sum(replace(each, whole=budget.whole).host_bytes(self.share, integrated) for each in here)
        what = "the experts and the card, which shares it," if integrated else "the experts"
        check_host_memory(needed, free, what)
        for layer in list(sizes)[: budget.whole]:
            layer.home_of_tables = None
        self._allocate()

    def _budget_of(self, target: Sized, layers: list[int]) -> Budget:
        card = _card_memory(self.device)
        # Only the last stage of a pipeline has the draft.
        if draft_config_of(self.config) is None or not get_pp_group().is_last_rank:
            return budget_of(target, None, self.config, card, layers)
        budget = budget_of(target, self._sized_draft(), self.config, card, layers)
        gc.collect()  # the draft, before the pool takes its place
        return budget

    def _sized_draft(self) -> Sized | None:
        """Build the draft on the card, since vLLM's caches would keep any meta tensor for the real one."""
        global loading
        loading = None  # its experts are not offloaded
        try:
            return build_draft(self.config, self.device)
        except Exception as error:  # vLLM builds some kinds of draft in ways of their own
            logger.warning(
                "moe plugin: the draft's size is unknown (%r), so no room is left for it; if the card runs "
                "out of memory, set %s to a smaller share than this log names",
                error,
                settings.RESIDENT,
            )
            return None
        finally:
            loading = self

    def _is_integrated(self) -> bool:
        return self.device.type == "cuda" and bool(
            torch.cuda.get_device_properties(self.device).is_integrated
        )

    def _allocate(self) -> None:
        for layer, tables in self.tables.items():
            for table in tables:
                if layer.home_of_tables:
                    table.data = self.in_host_memory(_first(table).cpu().expand(table.shape).contiguous())
                else:
                    table.data = table.data.contiguous()

    def make_pool(self, model: torch.nn.Module) -> Pool:
        """Make the pool of a model that has loaded, and give each offloaded layer its share."""
        if self.budget is None:
            raise Refusal("this loader does not show the plugin its model; use the model's safetensors")
        layers = [each.routed_experts for each in runners_of(model) if each.routed_experts.home_of_tables]
        tables = []
        for layer in layers:
            try:
                tables.append(experts_of(layer))
            except Unsupported as error:
                raise Refusal(f"the plugin cannot run {layer.layer_name}: {error}. Unset it") from error
        total = sum(each.matrices[1].shape[0] for each in tables)
        pool = Pool(tables, round(self.share * total), self.device)
        for layer, cached in zip(layers, pool.layers, strict=True):
            layer.cached_layer = cached

        logger.info(
            "moe plugin: %.1f%% of the experts are resident: %d of %d, in %s; all take %s of host memory",
            100 * pool.entries / pool.total,
            pool.entries,
            pool.total,
            gib(pool.nbytes),
            gib(self.budget.pooled),
        )
        if self.budget.whole:
            logger.info("moe plugin: %d more layers are on the card alone", self.budget.whole)
        if settings.misses() == "cpu":
            try:
                mailbox = pool.compute_misses_on_cpu(worker_threads(self.ranks_here))
                mailbox.most_tokens = 0  # until its race
            except Unsupported as error:
                logger.warning("moe plugin: misses are copied, because %s", error)
        return pool


def _budgets_of_ranks(budget: Budget) -> tuple[list[Budget], list[Budget]]:
    """Return every rank's budget, so that all decide alike, and those of the ranks on this host."""
    group = get_world_group()
    host = socket.gethostname()
    ranks = [(host, budget)] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(ranks, (host, budget), group=group.cpu_group)
    return [each for _, each in ranks], [each for name, each in ranks if name == host]


def _first(table: torch.Tensor) -> torch.Tensor:
    return table.data[(0,) * table.dim()]
