"""A forked process as one rank of a ROCm server, whose tensors and collectives are the CPU's."""

import contextlib
import sys
from unittest import mock

import torch
import triton.language as tl
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.quantization.utils import int8_utils
from vllm.platforms import current_platform

from tests.rocm.layers import Card, without_the_card
from tests.stand_ins.card import rounding_as_hardware
from vllm_moe_plugin.integrations.vllm.host.worker import HostCommunicator


class Communicator(HostCommunicator):
    """Notes the dtype of the tokens that are dispatched. gloo cannot add FP8."""

    sent = set()  # noqa: RUF012

    def _all_group_ranks_share_shm_group_name(self):
        return False

    def _sum(self, tensor):
        if tensor.element_size() > 1:
            return super()._sum(tensor)
        return super()._sum(tensor.view(torch.uint8)).view(tensor.dtype)

    def dispatch(self, hidden_states, *args, **kwargs):
        self.sent.add(hidden_states.dtype)
        return super().dispatch(hidden_states, *args, **kwargs)


@contextlib.contextmanager
def forked_rank(backends):
    """Some of what it changes stays changed."""
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "PIN_MEMORY" in vars(module):
            module.PIN_MEMORY = False
    build_group = parallel_state.GroupCoordinator.__init__

    def on_the_cpu(*args, **kwargs):
        with mock.patch.dict(vars(current_platform), is_cuda_alike=lambda: False):
            build_group(*args, **kwargs)

    with (
        without_the_card(),
        rounding_as_hardware(),
        mock.patch.object(int8_utils, "round_int8", rounded_to_int8),
        # vLLM registers its ops only for the card.
        mock.patch.object(moe_runner.MoERunner, "_select_forward", plain_entry),
        mock.patch.dict(vars(current_platform), use_custom_op_collectives=lambda: False),
        mock.patch.object(Card, "backends", backends),
        mock.patch.object(parallel_state.GroupCoordinator, "__init__", on_the_cpu),
        mock.patch.dict(
            vars(current_platform), get_device_communicator_cls=lambda: f"{__name__}.Communicator"
        ),
    ):
        yield


def rounded_to_int8(values):
    """The interpreter has no device library."""
    return tl.floor(values + 0.5).to(tl.int8)


def plain_entry(runner):
    return moe_runner._moe_forward if runner._shared_experts is None else moe_runner._moe_forward_shared
