"""Let vLLM build and process a model with no weights, no card and no other ranks. For a child process."""

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm import _custom_ops
from vllm.distributed import parallel_state
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.worker import workspace

from ..patches.scoped import QUANTISATION

# What loaders ask of values. They are told that all is well: scales agree, and nothing is NaN.
ANSWERS: dict[Callable[..., Any], Any] = {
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in ANSWERS and args[0].is_meta and not (func in (torch.any, torch.Tensor.any) and args[1:]):
            return ANSWERS[func]
        if func is torch.Tensor.cuda or (func is torch.Tensor.cpu and args[0].is_meta):
            return args[0].to("meta")
        if func is torch.Tensor.to:
            args = [_off_the_card(each) for each in args]
        options = {name: _off_the_card(each) for name, each in (kwargs or {}).items()}
        return func(*args, **options)


def _off_the_card(value: Any) -> Any:
    return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class AnyAttention(TritonAttentionBackend):
    """Its kernels hold no weights, and most need a compiled library."""

    @staticmethod
    def get_impl_cls() -> Any:
        return mock.MagicMock(return_value=mock.MagicMock(dcp_world_size=1))


class AnyLatentAttention(AnyAttention):
    @classmethod
    def is_mla(cls) -> bool:
        return True


def _attention_for(selected: Any, attn_selector_config: Any, **_: Any) -> str:
    return f"{__name__}.{'AnyLatentAttention' if attn_selector_config.use_mla else 'AnyAttention'}"


class ImportFailed(BaseException):
    """vLLM would swallow an Exception, and say only that it failed to inspect the model."""


def _in_this_process(inspect_class: Callable[[], Any]) -> Any:
    try:
        return inspect_class()
    except Exception as error:
        raise ImportFailed(error) from error


def prepare() -> None:
    vars(torch.ops).update(_C=mock.MagicMock())  # layers look their kernels up as they are built
    _custom_ops.gptq_shuffle = lambda *_: None  # it works in place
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
    """Where the card that builds the model only stands for another."""
    stack = contextlib.ExitStack()
    for module in [each for name, each in sys.modules.items() if name.startswith(QUANTISATION)]:
        for name in [each for each in vars(module) if each.endswith("_linear_kernel")]:
            stack.enter_context(mock.patch.object(module, name, return_value=mock.MagicMock(__name__=name)))
    return stack


def be_first_rank(tp: int, dp: int) -> None:
    """Of groups that have the right sizes, and never communicate."""
    alone = parallel_state.GroupCoordinator([[0]], 0, "gloo", use_device_communicator=False)
    alone.device = torch.device("meta")
    sizes = dict(_TP=tp, _ETP=tp, _DP=dp, _EP=tp * dp, _PP=1, _DCP=1, _PCP=1, _WORLD=1)
    for name, size in sizes.items():
        group = vars(parallel_state)[name] = copy.copy(alone)
        group.world_size, group.ranks = size, list(range(size))
        group.device_communicator = mock.Mock(**{"all2all_manager.world_size": size})
