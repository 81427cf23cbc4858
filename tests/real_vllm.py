"""Real vLLM layers and models in this process, with no engine round them."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
from transformers import MixtralConfig
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from vllm_moe_plugin import patches, runners
from vllm_moe_plugin.integrations.vllm.startup import adopt
from vllm_moe_plugin.ops import Experts, Routing, route, run_experts

# A child process for each architecture would take longer than the tests.
inspecting_in_process = functools.partial(
    mock.patch.object, registry, "_run_in_subprocess", lambda run: run()
)
_scratch = tempfile.TemporaryDirectory()


def config_for(folder=None, dtype="float32", scheme=None, **options):
    """With no folder, of a model whose config.json has that `quantization_config`."""
    if folder is None:
        folder, quantised = (
            tempfile.mkdtemp(dir=_scratch.name),
            {"quantization_config": scheme} if scheme else {},
        )
        config = MixtralConfig(architectures=["MixtralForCausalLM"]).to_dict() | quantised
        Path(folder, "config.json").write_text(json.dumps(config))
    with inspecting_in_process():
        arguments = dict(skip_tokenizer_init=True, enforce_eager=True, max_model_len=128) | options
        config = EngineArgs(model=str(folder), dtype=dtype, **arguments).create_engine_config()
    if runners.is_active_by_default(current_platform):
        patches.apply_for_loading()  # as a loader would
    parallel, store = config.parallel_config, tempfile.mkdtemp(dir=_scratch.name)
    tp = parallel.tensor_parallel_size
    engine, rank = divmod(torch.distributed.get_rank() if torch.distributed.is_initialized() else 0, tp)
    parallel.data_parallel_rank = parallel.data_parallel_index = engine  # see tests/ranks.py
    with set_current_vllm_config(config):
        init_distributed_environment(tp, rank, f"file://{store}/ranks", 0, "gloo")
        ensure_model_parallel_initialized(tp, 1)
    return config


def load(folder, **options):
    """The model as a worker has it after loading, and its config."""
    config = config_for(folder, **options)
    with set_current_vllm_config(config), inspecting_in_process():
        return get_model(vllm_config=config), config


def runners_of(model):
    return [module for module in model.modules() if isinstance(module, MoERunner)]


def on_plugin(model):
    return [bool(runner._moe_plugin and runner._moe_plugin.kernels) for runner in runners_of(model)]


@contextlib.contextmanager
def step(config):
    """What upstream's path needs round it."""
    with set_current_vllm_config(config), set_forward_context(None, config), torch.no_grad():
        yield


class Block(torch.nn.Module):
    """A gate and a real runner, held as vLLM's models hold them."""

    def __init__(self, config, experts=8, hidden=64, width=32, top_k=2, owns_gate=True, **options):
        super().__init__()
        self.config, dtype = config, config.model_config.dtype
        name = f"model.layers.{len(config.compilation_config.static_forward_context)}.mlp"
        with set_current_vllm_config(config):
            self.gate = ReplicatedLinear(
                hidden, experts, bias=False, params_dtype=dtype, prefix=f"{name}.gate"
            )
            options = dict(options, gate=self.gate if owns_gate else None, prefix=f"{name}.experts")
            self.experts = FusedMoEFactory(experts, top_k, hidden, width, params_dtype=dtype, **options)
        for parameter in self.requires_grad_(False).parameters():
            if parameter.is_floating_point():
                parameter.copy_(torch.randn(parameter.shape) / 6)

    @property
    def layer(self):
        return self.experts.routed_experts

    def adopted(self, required=False):
        with set_current_vllm_config(self.config):
            adopt(self, self.config, required)
        return self

    def tokens(self, *size):
        return torch.randn(*size, self.gate.input_size).to(self.config.model_config.dtype)

    def forward(self, x):
        return self.experts(x, x if self.experts.gate is not None else self.gate(x)[0])

    def expected(self, x, logits=None, routing=Routing(2), bias=None, **options):  # noqa: B008
        choice = route(self.gate(x)[0] if logits is None else logits, routing, bias, "reference")
        return run_experts(
            x, Experts(self.layer.w13_weight, self.layer.w2_weight, **options), *choice, "reference"
        )
