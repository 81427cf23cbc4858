"""The worker and the collectives, without the CPU extension's NUMA binding and shared memory."""

import contextlib
import functools
from types import SimpleNamespace
from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import sampler
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.workspace import init_workspace_manager

from .linear_attention import gated_delta_rule


def gumbel_sample(
    logits: torch.Tensor,
    requests: torch.Tensor,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    **_: Any,
) -> torch.Tensor:
    """Of logits that have had their temperature. Interpreted, vLLM's kernel takes longer than the model."""
    noise = torch.zeros_like(logits, dtype=torch.float32)
    for row, (request, position) in enumerate(zip(requests.tolist(), positions.tolist(), strict=True)):
        if temperatures[request]:
            stream = torch.Generator().manual_seed(hash((int(seeds[request]), position)))
            noise[row].exponential_(generator=stream).log_()
    return (logits - noise).argmax(1)


class HostWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True
        topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel
        sampler.gumbel_sample = gumbel_sample

    def init_device(self) -> None:
        super().init_device()
        init_workspace_manager(self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        for module in self.get_model().modules():
            if type(module).__name__ == "QwenGatedDeltaNetAttention":
                module._forward_core = functools.partial(gated_delta_rule, module)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class HostPunica(PunicaWrapperCPU):
    @property
    def token_mapping_meta(self) -> Any:
        """Each token's adapter, under the names that it has on a GPU."""
        adapters = self.token_lora_indices
        return SimpleNamespace(
            token_lora_mapping=self._token_lora_indices, no_lora_flag_cpu=(adapters < 0).all()
        )


class HostCommunicator(CpuCommunicator):
    """gloo has no collectives of uneven sizes, so both are built from a sum."""

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        torch.distributed.all_reduce(tensor, group=self.device_group)
        return tensor

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        lengths = sizes or [input_.shape[dim]] * self.world_size
        parts = [input_.new_zeros(*input_.shape[:dim], length, *input_.shape[dim:][1:]) for length in lengths]
        parts[self.rank_in_group] = input_
        return self._sum(torch.cat(parts, dim))

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        lengths = sizes or [input_.shape[dim] // self.world_size] * self.world_size
        return self._sum(input_.clone()).split(lengths, dim)[self.rank_in_group]
