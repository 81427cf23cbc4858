"""What the plugin meets of Gaudi's platform plugin, which cannot be imported without the chip's software."""

import sys
import types

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

MOE_MODULE = "vllm_gaudi.ops.hpu_fused_moe"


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
    return package


class ConvertedOp(torch.nn.Module):
    """A layer's `moe_op` after INC, which converts that class only on a Gaudi. It takes the weights away."""

    orig_mod = None

    def __init__(self, layer, first=0):
        super().__init__()
        self.w12, self.w3 = layer.w13_weight.data.unbind(), layer.w2_weight.data.unbind()
        self.experts_min, self.experts_max = first, first + len(self.w3) - 1
        layer.w13_weight.data = layer.w2_weight.data = torch.empty(0)

    def forward(self, x, table, weights, permuted_weights, activation):
        return torch.ops.hpu.mixture_of_experts.fused_weights(
            x,
            table,
            weights,
            self.w12,
            self.w3,
            permuted_weights,
            activation,
            self.experts_min,
            self.experts_max,
        )
