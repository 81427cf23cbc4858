"""Let vLLM build and process a model with no weights, no card and no other ranks. For a child process."""

import contextlib
import copy
import functools
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm import _custom_ops
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.worker import workspace

from ..patches.scoped import QUANTISATION

# In vLLM's ROCm build. It looks for them to choose a dense layer's kernel, and checks the card itself.
DENSE_ROCM_KERNELS = ("gptq_gemm_rdna3", "mxfp4_w4a8_gemv_rdna3")
# What loaders ask of values. They are told that all is well: scales agree, and nothing is NaN.
ANSWERS: dict[Callable[..., object], object] = {
    torch.allclose: True,
    torch.equal: True,
    torch.Tensor.item: 1,
    torch.Tensor.__int__: 1,
    torch.Tensor.__float__: 1.0,
    torch.Tensor.__bool__: True,
    torch.Tensor.any: torch.tensor(False),
    torch.any: torch.tensor(False),
}


class OnMeta(TorchFunctionMode):
    """What would go to the card gets a shape and no memory."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in ANSWERS and args[0].is_meta:
            keeps_dimensions = func in (torch.any, torch.Tensor.any) and len(args) > 1
            if not keeps_dimensions:
                return ANSWERS[func]
        if func is torch.Tensor.cuda or (func is torch.Tensor.cpu and args[0].is_meta):
            return args[0].to("meta")
        if func is torch.Tensor.to:
            args = [_off_the_card(each) for each in args]
        options = {name: _off_the_card(each) for name, each in (kwargs or {}).items()}
        return func(*args, **options)


def _off_the_card(value: object) -> object:
    return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class AnyAttention(TritonAttentionBackend):
    """Its kernels hold no weights, and most need a compiled library."""

    @staticmethod
    def get_impl_cls() -> mock.MagicMock:
        return mock.MagicMock(return_value=mock.MagicMock(dcp_world_size=1))


class AnyLatentAttention(AnyAttention):
    @classmethod
    def is_mla(cls) -> bool:
        return True


def _attention_for(selected: object, attn_selector_config: AttentionSelectorConfig, **_: object) -> str:
    return f"{__name__}.{'AnyLatentAttention' if attn_selector_config.use_mla else 'AnyAttention'}"


class ImportFailed(BaseException):
    """vLLM would swallow an Exception, and say only that it failed to inspect the model."""


def _in_this_process(inspect_class: Callable[[], object]) -> object:
    try:
        return inspect_class()
    except Exception as error:
        raise ImportFailed(error) from error


class AnyAiter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives every module of AITER, with every name in it. The real package needs a card to be imported."""

    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        is_aiter = name.startswith("aiter.")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_aiter else None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module).update(__getattr__=_any_name)


def _any_name(name: str) -> mock.MagicMock:
    if name.startswith("__"):  # Python's own tools ask each module for these
        raise AttributeError(name)
    return mock.MagicMock(name=name)


def prepare() -> None:
    """Stand in for the compiled libraries and the devices that vLLM asks for as it builds a model."""
    aiter = AnyAiter()
    sys.meta_path.insert(0, aiter)
    for module in [each for name, each in sys.modules.items() if name.partition(".")[0] == "aiter"]:
        aiter.exec_module(module)
    for name in DENSE_ROCM_KERNELS:
        setattr(torch.ops._rocm_C, name, mock.Mock())
    vars(torch.ops).update(_C=mock.MagicMock())  # layers look their kernels up as they are built
    _custom_ops.gptq_shuffle = lambda *_: None  # it works in place
    # Only an all-to-all library would widen a layer, and it need not be installed here.
    all2all_utils.maybe_roundup_layer_hidden_size = lambda hidden_size, *_, **__: hidden_size
    workspace.init_workspace_manager(torch.device("meta"))
    vars(torch.cuda).update(Stream=mock.Mock, current_device=lambda: "meta")
    vars(torch.accelerator).update(current_device_index=lambda: "meta")
    flash = "vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"
    sys.modules.update(dict.fromkeys(flash, mock.MagicMock()))
    vars(fa_utils).setdefault("compile_flash_attn_varlen_func_from_specs", None)
    vars(current_platform).update(get_attn_backend_cls=_attention_for)
    registry._run_in_subprocess = _in_this_process
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), world_size=1, rank=0)


def with_any_linear_kernel() -> contextlib.ExitStack:
    """Let every dense layer find a kernel, where the card that builds it only stands for another."""
    stack = contextlib.ExitStack()
    for module in [each for name, each in sys.modules.items() if name.startswith(QUANTISATION)]:
        for name in [each for each in vars(module) if each.endswith("_linear_kernel")]:
            stack.enter_context(mock.patch.object(module, name, return_value=mock.MagicMock(__name__=name)))
    return stack


@functools.cache
def _group_of_one() -> parallel_state.GroupCoordinator:
    """Make a group with only this process in it. It is made once, since its threads poll for ever."""
    group = parallel_state.GroupCoordinator([[0]], 0, "gloo", use_device_communicator=False)
    group.device = torch.device("meta")
    return group


def be_first_rank(tp: int, dp: int) -> None:
    """Make this process the first rank of groups that have the right sizes, and never communicate."""
    sizes = dict(_TP=tp, _ETP=tp, _DP=dp, _EP=tp * dp, _PP=1, _DCP=1, _PCP=1, _WORLD=1)
    for name, size in sizes.items():
        group = vars(parallel_state)[name] = copy.copy(_group_of_one())
        group.world_size = size
        group.ranks = list(range(size))
        group.device_communicator = mock.Mock(**{"all2all_manager.world_size": size})
