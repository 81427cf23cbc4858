"""These are vLLM's CPU worker and collectives, less the CPU extension's NUMA binding and shared memory."""

import contextlib
from typing import NamedTuple

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.workspace import init_workspace_manager


class HostWorker(CPUWorker):
    """This is vLLM's CPU worker, without the calls that need the compiled extension."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        Worker.__init__(self, *args, **kwargs)  # CPUWorker's own calls the extension
        self.parallel_config.disable_custom_all_reduce = True

    def init_device(self) -> None:
        super().init_device()
        init_workspace_manager(self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class TokenAdapters(NamedTuple):
    """This holds each token's LoRA adapter, under the names that it has on a GPU."""

    token_lora_mapping: torch.Tensor
    no_lora_flag_cpu: torch.Tensor


class HostPunica(PunicaWrapperCPU):
    """This is vLLM's LoRA wrapper for a CPU, which also shows each token's adapter as a GPU's does."""

    @property
    def token_mapping_meta(self) -> TokenAdapters:
        return TokenAdapters(self._token_lora_indices, (self.token_lora_indices < 0).all())


class HostCommunicator(CpuCommunicator):
    """This builds the collectives of uneven sizes from a sum, since gloo has none."""

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        torch.distributed.all_reduce(tensor, group=self.device_group)
        return tensor

    def all_gatherv(
        self, input_: torch.Tensor | list[torch.Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self._gathered(tensor, dim, sizes) for tensor in input_]
        return self._gathered(input_, dim, sizes)

    def _gathered(self, own: torch.Tensor, dim: int, sizes: list[int] | None) -> torch.Tensor:
        """Join the ranks' tensors. Each rank adds its own, with zeros in the others' places."""
        lengths = sizes or [own.shape[dim]] * self.world_size
        shape = list(own.shape)
        shape[dim] = sum(lengths)
        joined = own.new_zeros(shape)
        joined.split(lengths, dim)[self.rank_in_group].copy_(own)
        return self._sum(joined)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        lengths = sizes or [input_.shape[dim] // self.world_size] * self.world_size
        return self._sum(input_.clone()).split(lengths, dim)[self.rank_in_group]
