"""What the plugin meets of Gaudi's platform plugin, which cannot be imported without the chip's software.

The names are vllm-gaudi's, because INC finds modules by class name and reads their attributes.
"""

import sys
import types

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

MOE_MODULE = "vllm_gaudi.ops.hpu_fused_moe"
RUNNER_MODULE = "vllm_gaudi.v1.worker.hpu_model_runner"


def install(monkeypatch):
    """Like the real one, `register_ops` overwrites `forward` once, on import, and keeps the old one aside."""
    package = types.SimpleNamespace(forward_calls=0)

    def register_ops():
        if MOE_MODULE in sys.modules:
            return
        module = types.SimpleNamespace(_orig_default_moe_runner_forward=MoERunner.forward)

        def forward(self, *args, **kwargs):
            package.forward_calls += 1
            return module._orig_default_moe_runner_forward(self, *args, **kwargs)

        monkeypatch.setitem(sys.modules, MOE_MODULE, module)
        monkeypatch.setattr(MoERunner, "forward", forward)

    package.register_ops = register_ops
    monkeypatch.setitem(sys.modules, "vllm_gaudi", package)
    monkeypatch.setitem(sys.modules, RUNNER_MODULE, types.SimpleNamespace(HPUModelRunner=HPUModelRunner))
    return package


class MoeMatmul(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight


class VllmMixtureOfExpertsOp(torch.nn.Module):
    """A layer's `moe_op`. At first its lists are views of the layer's tables."""

    bias = None

    def __init__(self, layer, first=0):
        super().__init__()
        self.w13_list = torch.nn.ModuleList(map(MoeMatmul, layer.w13_weight.data))
        self.w2_list = torch.nn.ModuleList(map(MoeMatmul, layer.w2_weight.data))
        self.num_experts = len(self.w2_list)
        self.experts_min, self.experts_max = first, first + self.num_experts - 1

    def forward(self, x, table, weights, permuted_weights=True, activation="silu"):
        lists = [[each.weight for each in matrices] for matrices in (self.w13_list, self.w2_list)]
        options = permuted_weights, activation, self.experts_min, self.experts_max
        return torch.ops.hpu.mixture_of_experts.fused_weights(x, table, weights, *lists, *options)


def _layers(model):
    return [module.routed_experts for module in model.modules() if isinstance(module, MoERunner)]


def detach(model):
    for layer in _layers(model):
        for table, matrices in (
            (layer.w13_weight, layer.moe_op.w13_list),
            (layer.w2_weight, layer.moe_op.w2_list),
        ):
            for matrix, expert in zip(matrices, table.data, strict=True):
                matrix.weight = expert.clone()
            table.data = table.new_empty(0)


def sync_gates(model):
    """Every runner gets its block's gate, even one that was built without."""
    for block in model.modules():
        if hasattr(block, "gate") and isinstance(getattr(block, "experts", None), MoERunner):
            object.__setattr__(block.experts, "gate", block.gate)


class HPUModelRunner:
    """The order of vllm-gaudi's `load_model`. Its moves to the card have nothing to do on a CPU."""

    def load_model(self, loader, config, convert=None, prepare=None):
        self.model = loader.load_model(config, config.model_config)
        if prepare or convert:
            for runner in filter(lambda each: isinstance(each, MoERunner), list(self.model.modules())):
                # Unregistered, so that INC meets each gate once, under its block.
                object.__setattr__(runner, "gate", runner._modules.pop("gate", None))
        if prepare:
            prepare(self.model)
        elif convert:
            detach(self.model)
            convert(self.model)
        if prepare or convert:
            sync_gates(self.model)
        self._maybe_compile(self.model)
        return self.model

    def _maybe_compile(self, *args, **kwargs):
        pass


class ConvertedOp(torch.nn.Module):
    """An op that takes the weights away after the plugin has adopted the layer."""

    orig_mod = None

    def __init__(self, layer, first=0):
        super().__init__()
        self.plain = VllmMixtureOfExpertsOp(layer, first)
        self.experts_min, self.experts_max = self.plain.experts_min, self.plain.experts_max
        layer.w13_weight.data = layer.w2_weight.data = torch.empty(0)

    def forward(self, *args, **kwargs):
        return self.plain(*args, **kwargs)
