"""vLLM's own worker methods, round a model that has no engine."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from vllm_moe_plugin import patches


def worker_of(model, config, draft=None):
    assert patches.apply(patches.IN_WORKERS) is None  # as in a worker's process
    runner = mock.MagicMock(vllm_config=config, model=model, extensible_kv_cache=None)
    runner.get_model = lambda: model
    runner.get_draft_model = lambda: draft
    for name in ("model_config", "load_config", "lora_config", "speculative_config"):
        setattr(runner, name, getattr(config, name))
    runner.reload_weights = functools.partial(GPUModelRunner.reload_weights, runner)
    worker = mock.MagicMock(vllm_config=config, model_runner=runner, _kv_cache_reclaimable=False)
    worker.get_model = runner.get_model
    worker.get_draft_model = runner.get_draft_model
    return worker


def reloaded(model, config, path, draft=None):
    Worker.reload_weights(worker_of(model, config, draft), None, str(path))


def reloaded_from(model, config, tensors, is_checkpoint_format=True):
    with torch.no_grad():
        Worker.reload_weights(worker_of(model, config), iter(tensors), None, is_checkpoint_format)


class Sleeper:
    """The CPU has no sleep mode, so here the allocator's part is to fill the pool's memory with rubbish."""

    def __init__(self, model, config):
        self.worker = worker_of(model, config)
        self.pool = model.moe_plugin.pool

    @contextlib.contextmanager
    def _without_a_card(self):
        card = SimpleNamespace(synchronize=lambda *_: None, get_memory_info=lambda *_: (1 << 30, 1 << 30))
        with mock.patch.multiple(torch.accelerator, **vars(card)):
            yield

    def sleep(self):
        with self._without_a_card():
            Worker.sleep(self.worker, 1)
        for partition in self.pool.partitions if self.pool else ():
            for tensor in (partition.memory, *partition.state):
                tensor.fill_(1)

    def wake_up(self, tags=None):
        with self._without_a_card():
            Worker.wake_up(self.worker, tags)


def updated_by_plan(model, config, tensors):
    """As an RL trainer does: vLLM traces the loaders once, and then copies past them."""
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader import reload

    with set_current_vllm_config(config), torch.no_grad():
        reload.check_plannable(model)
        reload.start_reload(model)
        plan = reload.plan_loads(
            model, [ParamMeta(name, each.dtype, tuple(each.shape)) for name, each in tensors.items()]
        )
        reload.load_planned(model, plan, tensors.items())
        reload.finish_reload(model, config.model_config, torch.device("cpu"))
