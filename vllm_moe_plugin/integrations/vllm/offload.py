"""Load a model with its experts in host memory, and a pool of the hot ones on the card.

Each layer gives its tables back as soon as it is built. Once the whole model stands, and before any weight is
read, its needs are known: it is refused, or built again as usual if it fits, or given its host memory.
"""

import contextlib
import functools
import gc
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil
import torch
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.distributed import get_world_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.utils import cpu_resource_utils, torch_utils

from ... import settings
from ...ops.checks import Unsupported
from ...ops.offload import Pool
from ...plan.memory import GIB, USABLE, Budget, gib
from ...runners import at_home
from ...settings import RESIDENT, PluginError
from .describe import check_features, experts_of
from .methods import row_of
from .owning import built_plain, left_as_loaded, may_own

POOL = "_moe_plugin_pool"  # where a model keeps it
FIXED_WORKING_BYTES = 3 * GIB // 2  # the runtime, libraries' workspaces and captured graphs
loading: "Loading | None" = None


def refusal(reason: str) -> PluginError:
    return PluginError(f"moe plugin: {RESIDENT} is {settings.resident()}, but {reason}")


def check_options(vllm_config: Any) -> None:
    parallel, offload, runner = (
        vllm_config.parallel_config,
        vllm_config.offload_config,
        at_home(current_platform),
    )
    ranks, size, group = (
        parallel.data_parallel_size,
        offload.uva.cpu_offload_gb,
        offload.prefetch.offload_group_size,
    )
    obstacles = {
        f"{settings.BACKEND} is off; drop one": settings.backend() == "off",
        "this device cannot read host memory; use more ranks": runner and not runner.offloads,
        f"--data-parallel-size is {ranks}; use tensor or expert parallelism": ranks > 1,
        "LoRA is on; merge the adapter into the model": vllm_config.lora_config is not None,
        f"--cpu-offload-gb is {size}; drop one": size > 0,
        f"--offload-group-size is {group}; drop one": group > 0,
    }
    for reason, present in obstacles.items():
        if present:
            raise refusal(reason)


class _Fits(Exception):
    pass


def load(loader: Any, vllm_config: Any, load_model: Callable[[], Any]) -> Any:
    global loading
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
    loading = own
    try:
        with contextlib.suppress(_Fits):
            return own.finish(load_model())
    finally:
        loading = None
    # vLLM refuses a layer's name that it has seen.
    compilation.static_forward_context.clear()
    compilation.static_forward_context.update(known[0])
    compilation.static_all_moe_layers[:] = known[1]
    settings.logger.info("moe plugin: 100%% of the experts are resident: %s", own.budget)
    own.tables.clear()
    gc.collect()  # the first build, whose other weights are on the card
    return load_model()


def card_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def _free_host_bytes() -> int:
    """Within a container's limit, where vLLM can read it."""
    return getattr(cpu_resource_utils, "get_available_memory", lambda: psutil.virtual_memory().available)()


class Loading:
    def __init__(self, vllm_config: Any) -> None:
        self.config, self.share = vllm_config, 0.0
        self.device = torch.empty(0, device=vllm_config.device_config.device_type).device
        self.tables: dict[Any, list[torch.Tensor]] = {}
        self.budget: Budget | None = None

    def method_for(self, layer: Any, build: Callable[[], Any]) -> Any:
        if not may_own(layer):
            raise refusal(
                f"{layer.layer_name} must stay vLLM's; serve without sequence or context parallelism, EPLB, "
                "VLLM_BATCH_INVARIANT and --moe-backend"
            )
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
        self.tables[layer] = [
            each
            for name, each in layer._parameters.items()
            if name.startswith(("w13_", "w2_"))
            and each is not None
            and not torch.nn.parameter.is_lazy(each)
            and each.dim() > 1
            and each.numel()
        ]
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
        runners = _runners(model)
        for runner in runners:
            with _refusing(runner):
                check_features(runner)
        sizes = unbuilt or {
            layer: sum(each.nbytes for each in tables) for layer, tables in self.tables.items()
        }
        if not sizes and self.config.parallel_config.pipeline_parallel_size == 1:
            raise refusal(f"{self.config.model_config.model} has none of vLLM's MoE layers; unset it")
        self.budget = budget = self._budget(model, runners, list(sizes.values()), others)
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
        self.share = self._share(budget, runners)
        integrated = self.device.type == "cuda" and bool(
            torch.cuda.get_device_properties(self.device).is_integrated
        )
        needed = sum(each.host_bytes(self.share, integrated) for name, each in ranks if name == host)
        if needed > free:
            what = "the experts and the card, which shares it," if integrated else "the experts"
            raise refusal(
                f"{what} need {gib(needed)} of host memory, and {gib(free)} is free; "
                "free some, or use a smaller format"
            )
        for tables in self.tables.values():
            for table in tables:
                table.data = self.in_host_memory(_first(table).cpu().expand(table.shape).contiguous())

    def _budget(self, model: torch.nn.Module, runners: list[Any], layers: list[int], others: int) -> Budget:
        config, tables = self.config, {id(each) for tables in self.tables.values() for each in tables}
        tensors = (*model.parameters(), *model.buffers())
        others += sum(
            each.nbytes for each in tensors if id(each) not in tables and not torch.nn.parameter.is_lazy(each)
        )
        cache = config.cache_config.kv_cache_memory_bytes or _context_bytes(model, config)
        row = max(
            (
                2 * each.moe_config.hidden_dim * (2 * each.moe_config.experts_per_token + 16)
                for each in runners
            ),
            default=0,
        )
        logits = 16 * config.scheduler_config.max_num_seqs * config.model_config.get_vocab_size()
        working = cache + FIXED_WORKING_BYTES + row * config.scheduler_config.max_num_batched_tokens + logits
        card = int(card_bytes(self.device) * (config.cache_config.gpu_memory_utilization or USABLE))
        return Budget(card, others, working, sum(layers), max(layers, default=0))

    def _share(self, budget: Budget, runners: list[Any]) -> float:
        asked, total = settings.resident(), sum(each.moe_config.num_local_experts for each in runners)
        share, chosen = (
            min(1.0, budget.share) if isinstance(asked, str) else asked,
            runners[0].moe_config.experts_per_token,
        )
        if budget.share * total < chosen:
            raise refusal(
                f"the card has no room for a pool: {budget}. Lower --max-model-len, or use more ranks"
            )
        if share > budget.share:
            raise refusal(f"at most {budget.share} fits: {budget}. Use auto, or lower --max-model-len")
        if round(share * total) < chosen:
            raise refusal(
                f"that is {round(share * total)} of {total} experts, and a token needs {chosen} in a layer; "
                f"use at least {chosen / total:.2g}"
            )
        return share

    def finish(self, model: Any) -> Any:
        if self.budget is None:
            raise refusal("this loader does not show the plugin its model; use the model's safetensors")
        runners, layers = _runners(model), []
        for runner in runners:
            with _refusing(runner):
                layers.append(experts_of(runner.routed_experts))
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
                100 * pool.slots / pool.total,
                pool.slots,
                pool.total,
                gib(pool.nbytes),
                gib(self.budget.experts),
            ),
        )
        return model


def pool_of(model: torch.nn.Module) -> Pool | None:
    return vars(model).get(POOL)


def _context_bytes(model: torch.nn.Module, vllm_config: Any) -> int:
    """The KV cache of the longest request, and a tenth for padding to equal groups of layers."""
    getter = (
        "get_kv_cache_config" if hasattr(AttentionLayerBase, "get_kv_cache_config") else "get_kv_cache_spec"
    )
    needs = (
        getattr(each, getter)(vllm_config) for each in model.modules() if isinstance(each, AttentionLayerBase)
    )
    return int(1.1 * sum(each.max_memory_usage_bytes(vllm_config) for each in needs if each))


def _runners(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, MoERunner)]


def _first(table: torch.Tensor) -> torch.Tensor:
    return table.data[(0,) * table.dim()]


@contextlib.contextmanager
def _refusing(runner: Any) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise refusal(f"the plugin cannot run {runner.layer_name}: {error}. Unset it") from error
