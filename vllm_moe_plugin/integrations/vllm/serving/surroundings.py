"""The gate and the shared expert of a vLLM block: which of them our kernels take, and running the rest."""

import functools
from collections.abc import Callable

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from ....ops.backends.prepared import Binding
from ....ops.backends.reference import finish_block
from ....ops.block import Block, BlockShape, Gate
from ....ops.checks import Unsupported
from ....ops.measure.compare import FP8_ACTIVATION_TOLERANCE, row_error, tolerance
from ....ops.measure.samples import Sampler
from ....ops.spec import Experts
from ....plan.subject import Inner, Surroundings
from ....plan.trial import SEED
from ..upstream.linear import is_intercepted, matrix_of, plain
from . import modular, shared_experts
from .gate import GateSite

# Each computes down(act(gate_up(x))). Those with an `expert_gate` then multiply by its sigmoid.
SHARED_EXPERT_CLASSES = (
    "AfmoeMLP",
    "BailingMLP",
    "BailingMoeV3MLP",
    "DeepseekV2MLP",
    "Ernie4_5_MoeMLP",
    "Glm4MoeMLP",
    "Glm5NextMLP",
    "HYV3FeedForward",
    "K2HorizonMLP",
    "KimiMLP",
    "Qwen2MoeMLP",
    "Qwen3MoeMLP",
    "Step3p5MLP",
)
SHARED_EXPERT_PARTS = {"gate_up_proj", "act_fn", "down_proj", "expert_gate"}
WITNESSED_TOKENS = 4


class SharedBeside(Surroundings):
    """For a layer whose gate and sum stay in vLLM's `forward`. Its shared expert may use a second stream."""

    def __init__(self, runner: MoERunner, dispatched: bool) -> None:
        super().__init__()
        self.runner = runner
        self.dispatched = dispatched

    def as_received(self, x: torch.Tensor) -> torch.Tensor:
        return modular.as_received(self.runner.routed_experts, x) if self.dispatched else x

    def around(self, inner: Inner, x: torch.Tensor, logits: torch.Tensor, fused: bool) -> torch.Tensor:
        # Without the overlap it costs every entrant the same, and random tokens might reach a calibration.
        width = shared_experts.can_overlap(self.runner) and shared_experts.input_width(self.runner)
        if not width:
            return inner(x, logits)
        shared_input = x if x.shape[1] == width else x.new_ones(len(x), width)
        return shared_experts.beside(self.runner._shared_experts, shared_input, lambda: inner(x, logits))[1]


class WholeBlock(Surroundings):
    """For a layer that the plugin runs from the hidden states to the block's sum.

    It fuses nothing until `choose_parts` is called. `left` then says why a part stays vLLM's.
    """

    def __init__(self, runner: MoERunner, site: GateSite, device: torch.device) -> None:
        super().__init__()
        self.runner = runner
        self.site = site
        self.device = device
        self.shared_module = runner._shared_experts._layer if runner._shared_experts else None
        self.routed_scale, self.shared_scale = _output_scales(runner)
        self.left: dict[str, str] = {}
        self.shape: BlockShape | None = None
        self._fused_gate: torch.nn.Module | None = None
        self._fuses_shared = False
        self._modules: list[torch.nn.Module] = []  # every one that fusing would pass over
        self._current = Binding[Block | None]()

    def choose_parts(self, hidden: int, experts: int, witnessed: bool) -> None:
        """Decide what to fuse. With `witnessed`, a part must first give the same result as its module."""
        x = self._witness_tokens(hidden) if witnessed else None
        gate = self.site.current()
        if gate is not None and self._accepts("gate", lambda: self._check_gate(gate, (experts, hidden), x)):
            self._fused_gate = gate
            self._modules += gate.modules()
        shared = self.shared_module
        if shared is not None and self._accepts("shared expert", lambda: self._check_shared(hidden, x)):
            self._fuses_shared = True
            self._modules += shared.modules()
        if self._modules:
            self.shape = BlockShape.of(self._read(), self.runner.moe_config.in_dtype)

    def account(self) -> list[str]:
        """Say which parts are fused, and why any other is not."""
        parts = {"the gate": self._fused_gate is not None, "the shared expert": self._fuses_shared}
        fused = " and ".join(name for name, is_fused in parts.items() if is_fused)
        lines = [f"can run {fused} inside the experts' launches"] if fused else []
        return lines + [f"leave the {part} to vLLM: {reason}" for part, reason in self.left.items()]

    def block(self) -> Block | None:
        """Return the parts to fuse as they now are, or None if a module must be called after all."""
        if self.shape is None or any(map(is_intercepted, self._modules)):
            return None
        if self._fused_gate is not None and self.site.current() is not self._fused_gate:
            return None
        if self._fuses_shared and self.runner._shared_experts._layer is not self.shared_module:
            return None
        children = [child for module in self._modules for child in module._modules.values()]
        tensors = [
            tensor
            for module in self._modules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        ]
        return self._current.get(tensors, children, self._read_if_unchanged)

    def around(self, inner: Inner, x: torch.Tensor, logits: torch.Tensor, fused: bool) -> torch.Tensor:
        """Run the block for the race. A hook must not see random tokens, so its module is left out."""
        return self.run(
            inner, x, None if self._may_try_gate else logits, x if self._may_try_shared else None, fused
        )

    @functools.cached_property
    def _may_try_gate(self) -> bool:
        gate = self.site.current()
        return gate is not None and not any(map(is_intercepted, gate.modules()))

    @functools.cached_property
    def _may_try_shared(self) -> bool:
        if shared_experts.input_width(self.runner) is None or self.shared_module is None:
            return False
        return not any(map(is_intercepted, self.shared_module.modules()))

    def run(
        self,
        inner: Callable[..., torch.Tensor],
        x: torch.Tensor,
        logits: torch.Tensor | None,
        shared_input: torch.Tensor | None,
        fused: bool,
    ) -> torch.Tensor:
        """Run `inner`, and whatever of the block it leaves. `logits` is None if the gate has yet to run."""

        def routed() -> torch.Tensor:
            has_gate = fused and self._fused_gate is not None
            return inner(x, self.site.run(x) if logits is None and not has_gate else logits)

        if fused and self._sums_when_fused:
            return routed()
        if self.shared_module is None or shared_input is None:
            return self.summed(None, routed())
        return self.summed(*shared_experts.beside(self.runner._shared_experts, shared_input, routed))

    def summed(self, shared: torch.Tensor | None, routed: torch.Tensor) -> torch.Tensor:
        """Scale and add the two results as vLLM does, in one launch."""
        if shared is None:
            return routed if self.routed_scale == 1 else routed.mul_(self.routed_scale)
        routed = routed[:, : shared.shape[1]]
        if self.shared_scale == 1:
            return torch.add(shared, routed, alpha=self.routed_scale)
        return torch.add(routed, shared, alpha=self.shared_scale)

    @property
    def _sums_when_fused(self) -> bool:
        return self._fuses_shared or self.shared_module is None

    def _read(self) -> Block:
        gate = None if self._fused_gate is None else read_gate(self._fused_gate)
        if not self._sums_when_fused:
            return Block(gate)
        shared, shared_gate = read_shared(self.shared_module) if self.shared_module else (None, None)
        return Block(gate, shared, shared_gate, self.routed_scale, self.shared_scale)

    def _read_if_unchanged(self) -> Block | None:
        """Read the parts again. A reload leaves them as they were planned, and a conversion may not."""
        shared = self.shared_module if self._fuses_shared else None
        if shared is not None and not set(shared.modules()) <= set(self._modules):
            return None
        try:
            block = self._read()
        except ValueError:
            return None
        return block if BlockShape.of(block, self.runner.moe_config.in_dtype) == self.shape else None

    def _accepts(self, part: str, check: Callable[[], None]) -> bool:
        try:
            check()
        except ValueError as error:
            self.left[part] = str(error)
        return part not in self.left

    def _witness_tokens(self, hidden: int) -> torch.Tensor:
        return Sampler(self.device, SEED).normal(
            WITNESSED_TOKENS, hidden, dtype=self.runner.moe_config.in_dtype
        )

    def _check_gate(self, module: torch.nn.Module, size: tuple[int, int], x: torch.Tensor | None) -> None:
        gate = read_gate(module)
        if gate.weight.shape != size:
            raise Unsupported(f"its shape is {list(gate.weight.shape)}, and the experts' is {list(size)}")
        if x is not None:
            _witness(functools.partial(self.site.run, x), gate.logits(x), tolerance(x.dtype))

    def _check_shared(self, hidden: int, x: torch.Tensor | None) -> None:
        assert self.shared_module is not None
        expert, gate = read_shared(self.shared_module)
        up, down = expert.matrices
        if down.shape[1] != hidden:
            raise Unsupported(f"its hidden size is {down.shape[1]}, and the routed experts' is {hidden}")
        if x is not None:
            ours = finish_block(x, torch.zeros_like(x), Block(shared=expert, shared_gate=gate))
            # vLLM's kernels for quantised weights may round the activations to 8 bits.
            exact = up.format.is_dense and down.format.is_dense
            limit = tolerance(x.dtype) if exact else FP8_ACTIVATION_TOLERANCE
            _witness(functools.partial(self.shared_module, x), ours, limit)


def read_gate(module: LinearBase) -> Gate:
    """Read a gate in place. Raises ValueError if it is not a plain matrix that nothing else watches."""
    if is_intercepted(module):
        raise Unsupported("it has a hook")
    matrix = matrix_of(module)
    if not matrix.format.is_dense:
        raise Unsupported(f"it is in {matrix.format.name}")
    bias = None if module.bias is None or module.skip_bias_add else plain(module.bias)
    wanted_dtype = module.out_dtype if type(module).__name__ == "GateLinear" else None
    return Gate(matrix.data[0], bias, wanted_dtype or matrix.data.dtype)


def read_shared(module: torch.nn.Module) -> tuple[Experts, torch.Tensor | None]:
    """Read a shared expert in place, and its own gate's row if it has one. Raises ValueError."""
    parts = _parts_of(module)
    if any(map(is_intercepted, module.modules())):
        raise Unsupported("it has a hook")
    activation = parts["act_fn"]
    if type(activation).__name__ == "ActAndMulQuant":  # which may round for the next matrix, as that would
        activation = activation.act
    if type(activation).__name__ != "SiluAndMul":
        raise Unsupported(f"its activation is {type(activation).__name__}")
    first = parts["gate_up_proj"]
    second = parts["down_proj"]
    up = matrix_of(first)
    down = matrix_of(second)
    if first.bias is not None or second.bias is not None:
        raise Unsupported("it has biases")
    if second.reduce_results and second.tp_size > 1:
        raise Unsupported("it reduces its own result across ranks")
    if "expert_gate" not in parts:
        return Experts(up, down), None
    gate = read_gate(parts["expert_gate"])
    if gate.bias is not None or len(gate.weight) != 1:
        raise Unsupported("its own gate is not one plain row")
    return Experts(up, down), gate.weight


def _parts_of(module: torch.nn.Module) -> dict[str, LinearBase]:
    """Return a shared expert's modules by their usual names. Raises Unsupported for an unknown class."""
    parts = dict(module.named_children())
    if type(module).__name__ == "SharedExpertMLP":  # vLLM's wrapper round one of transformers' classes
        own_gate = {"expert_gate": parts["gate"]} if "gate" in parts else {}
        return _parts_of(parts["shared_experts"]) | own_gate
    if type(module).__name__ not in SHARED_EXPERT_CLASSES or not parts.keys() <= SHARED_EXPERT_PARTS:
        raise Unsupported(f"it is a {type(module).__name__}, of {', '.join(parts)}")
    return parts


def _witness(run_module: Callable[[], torch.Tensor], ours: torch.Tensor, limit: float) -> None:
    """Raise Unsupported unless vLLM's module gives the result that we compute from its tensors."""
    try:
        theirs = run_module()
    except Exception as error:
        raise Unsupported(f"it cannot be tried outside a step ({type(error).__name__}: {error})") from error
    difference = row_error(theirs, ours)
    if difference > limit:
        raise Unsupported(f"its result differs by {difference:.2g} from what the plugin reads in it")


def _output_scales(runner: MoERunner) -> tuple[float, float]:
    """Return the factors of the routed and the shared result. vLLM's own rule says which it scales."""
    one = torch.ones(1, dtype=runner.moe_config.in_dtype, device="cpu")
    shared_one = one.clone() if runner._shared_experts else None
    shared, _ = MoERunner._maybe_apply_routed_scale_to_output(runner, shared_one, one.clone())
    factor = float(runner.routed_scaling_factor)
    if shared is not None and shared != one:
        return 1.0, 1 / factor
    return factor, 1.0
