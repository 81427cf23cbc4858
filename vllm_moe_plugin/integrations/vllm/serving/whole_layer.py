"""A layer that the plugin runs from the hidden states to the block's sum, as one op under a compiler.

vLLM's `forward` then neither pads, scales nor adds, and only reduces the sum across ranks.
"""

import weakref

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ....ops.backends.plan import Plan
from ....plan.layer import PreparedLayer
from .fast_path import AdoptedLayer, padding_rows
from .surroundings import WholeBlock

_layers: "weakref.WeakValueDictionary[int, WholeLayer]" = weakref.WeakValueDictionary()


class WholeLayer(AdoptedLayer):
    """An adopted layer that returns its block's sum.

    For each call it chooses between the fused block, our kernels among vLLM's modules, and vLLM's own.
    """

    sums = True

    def __init__(self, runner: MoERunner, block: WholeBlock, plan: Plan, kernels: PreparedLayer) -> None:
        super().__init__(runner, block.site, plan, kernels, always_inlined=False)
        self.block = block
        # Stands for the layer in a graph. It is an input, where a name would give each layer its own graph.
        self.handle = torch.empty(1, device=block.device)
        _layers[self.handle.data_ptr()] = self

    def inlines(self, hidden_states: torch.Tensor) -> bool:
        return True

    def enter(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor | None,
        shared_experts_input: torch.Tensor | None,
        input_ids: torch.Tensor | None,
        layer_name: str,
        hidden_dim_unpadded: int,
    ) -> torch.Tensor:
        own_input = None if shared_experts_input is hidden_states else shared_experts_input
        if torch.compiler.is_compiling():
            return _block_op(hidden_states, router_logits, own_input, input_ids, self.handle)
        return self.sum(hidden_states, router_logits, own_input, input_ids)

    def sum(
        self,
        hidden_states: torch.Tensor,
        logits: torch.Tensor | None,
        shared_input: torch.Tensor | None,
        input_ids: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return the block's sum on this rank.

        `logits` is None if the gate must run, and `shared_input` unless the model gives one of its own.
        """
        if hidden_states.dim() != 2:
            rows = [each if each is None else each.flatten(0, -2) for each in (logits, shared_input)]
            result = self.sum(hidden_states.flatten(0, -2), rows[0], rows[1], input_ids)
            return result.reshape(hidden_states.shape)
        self._reserve_once()
        x = hidden_states
        if not self.serves(x):
            return self._by_vllm(x, logits, x if shared_input is None else shared_input, input_ids)
        if shared_input is None:
            fused = self._fused(x, logits)
            if fused is not None:
                return fused

        def routed(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            padded = _with_columns(x, self.prepared.hidden)
            return _with_columns(self._experts(padded, logits, input_ids), x.shape[1])

        return self.block.run(routed, x, logits, x if shared_input is None else shared_input, fused=False)

    def _fused(self, x: torch.Tensor, logits: torch.Tensor | None) -> torch.Tensor | None:
        """Run the fused block, or return None if this call cannot take it."""
        kernels = self.prepared
        if len(x) not in kernels.fused:
            return None
        parts = self.block.block()
        if parts is None or (parts.gate is not None and logits is not None):
            return None
        run_block = kernels.bound_block(x, parts)
        if run_block is None:
            return None

        def fused(x: torch.Tensor, logits: torch.Tensor | None) -> torch.Tensor:
            if logits is not None:
                self._check_width(logits)
            result = run_block(x, logits, kernels.source.selection_bias(), padding_rows(len(x)))
            self._capture(result.ids)
            return result.out

        return self.block.run(fused, x, logits, x, fused=True)

    def _by_vllm(
        self,
        x: torch.Tensor,
        logits: torch.Tensor | None,
        shared_input: torch.Tensor,
        input_ids: torch.Tensor | None,
    ) -> torch.Tensor:
        logits = self.gate.logits_for_upstream(x, x if logits is None else logits)
        padded = MoERunner._maybe_pad_hidden_states(self.runner, None, x)[0]
        result = self.runner.vllm_forward_impl(padded, logits, shared_input, input_ids)
        shared, routed = result if isinstance(result, tuple) else (None, result)
        return self.block.summed(shared, routed[:, : x.shape[1]])


def _with_columns(rows: torch.Tensor, count: int) -> torch.Tensor:
    """Pad with zeros, or cut, to that many columns."""
    missing = count - rows.shape[1]
    if missing > 0:
        return F.pad(rows, (0, missing))
    return rows[:, :count] if missing else rows


@torch.library.custom_op("vllm_moe::block", mutates_args=())
def _block_op(
    hidden_states: torch.Tensor,
    logits: torch.Tensor | None,
    shared_input: torch.Tensor | None,
    input_ids: torch.Tensor | None,
    handle: torch.Tensor,
) -> torch.Tensor:
    return _layers[handle.data_ptr()].sum(hidden_states, logits, shared_input, input_ids).contiguous()


_block_op.register_fake(lambda hidden_states, *rest: hidden_states.new_empty(hidden_states.shape))
