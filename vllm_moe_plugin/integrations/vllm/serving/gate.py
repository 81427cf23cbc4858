"""Find a runner's current gate, and decide whether it must run.

FP8 conversion replaces the gate under only one of its two parents, and vllm-gaudi may clear the runner's.
So we keep where the gate lives, and look there on each call.

| runner.gate      | placeholder or None     | real logits |
|------------------|-------------------------|-------------|
| live             | run it                  | run it      |
| never had one    | pass through; None: err | use them    |
| cleared or stale | run the block's, or err | use them    |
"""

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from . import outside_gates


class GateSite:
    """Where a runner's gate lives. It is no module, so that nothing is registered a second time."""

    def __init__(self, runner: MoERunner, parent: torch.nn.Module | None, name: str) -> None:
        self.runner = runner
        self.parent = parent
        self.name = name
        self.owned = runner.gate is not None  # whether the runner calls the gate, and not its block
        self.as_loaded = runner.gate  # only to tell which parent has had it replaced; never called from here

    @classmethod
    def find(cls, runner: MoERunner, places: dict[int, list[tuple[torch.nn.Module, str]]]) -> "GateSite":
        """Find the site. `places` maps the id of each module to the (parent, name) pairs that hold it."""
        homes = [place for place in places.get(id(runner.gate), []) if place[0] is not runner]
        if homes:
            return cls(runner, *homes[0])
        for block, held_as in places.get(id(runner), []):
            name = outside_gates.gate_name(block)
            if runner.gate is None and name and held_as == "experts":
                return cls(runner, block, name)
        return cls(runner, None, "")

    def take_from_block(self) -> None:
        """From now on, run the gate that the block has called itself, if it is such a block."""
        if self.parent is not None and not self.owned:
            outside_gates.move_gate_inside(self.parent)
            self.owned = True

    def current(self) -> LinearBase | None:
        """Return the gate that would run now, or None if no working one can be found."""
        gate = self.runner.gate if self._is_live() else self._in_block()
        return gate if _is_usable(gate) else None

    def _in_block(self) -> torch.nn.Module | None:
        if self.parent is None or not hasattr(self.parent, self.name):  # a quantiser may have removed it
            return None
        return getattr(self.parent, self.name)

    def _is_live(self) -> bool:
        gate = self.runner.gate
        if not _is_usable(gate):
            return False
        in_block = self._in_block()
        return in_block is None or in_block is gate or gate is not self.as_loaded

    def must_run(self, hidden_states: torch.Tensor, logits: torch.Tensor | None) -> bool:
        """Whether the gate has yet to run, by the table above."""
        # By identity, never by width: the hidden size can equal the expert count.
        if logits is not None and logits is not hidden_states:
            # vllm-gaudi hands a gate to runners built without one, whose models have already called it.
            return self.owned and self._is_live()
        if self.owned or self.runner.gate is not None:
            return True
        if logits is None:
            raise ValueError(
                f"{self.runner.layer_name} has no gate, and router_logits is None; pass the logits"
            )
        return False

    def run(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Call the gate, and return its logits."""
        gate = self.current()
        if gate is None:
            raise RuntimeError(
                f"{self.runner.layer_name} has lost its gate: the runner's was cleared or replaced, and its "
                "block holds no working one. Set the converted gate on the block or the runner."
            )
        if self.runner._fse_fuse_gate:  # the shared experts' logits follow the routed ones'
            joined = self.runner._combined_gate_weight
            if joined is None:  # older releases join the two on their first call
                joined = torch.cat([gate.weight, self.runner.shared_expert_gate.weight])
            return torch.nn.functional.linear(hidden_states, joined)
        logits = gate(hidden_states)
        return logits[0] if isinstance(logits, tuple) else logits

    def logits_for_upstream(
        self, hidden_states: torch.Tensor, logits: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Return the logits to pass to vLLM's own forward.

        Upstream calls `runner.gate` whenever it is set, so leave it set only if that is right.
        """
        must_run = self.must_run(hidden_states, logits)
        if must_run and self._is_live():
            return hidden_states
        if self.runner.gate is not None:
            self.runner.gate = None
        return self.run(hidden_states) if must_run else logits


def _is_usable(gate: torch.nn.Module | None) -> bool:
    """Whether a gate can be called.

    INC marks the module whose weight it has converted, and leaves a stub where it took no measurements.
    """
    if gate is None or type(gate).__name__ == "PatchedUnmeasuredModule":
        return False
    return hasattr(gate, "orig_mod") or not vars(gate).get("updated_fp8_weight")
