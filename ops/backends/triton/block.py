"""A whole block bound to a pair of tiles: the gate joins the router, and the shared expert both GEMMs."""

from typing import NamedTuple

import torch
import triton.language as tl

from ...block import Block, BlockResult
from ...checks import DTYPES
from ...spec import Experts, Routing, Shape
from ..base import DECODE_TOKENS, Tiles
from . import launch
from .cards import Profile
from .kernels.gate import Gates, gate_and_route
from .kernels.operands import Slots
from .launch import BoundGemm, Launch, SharedCall, cdiv, next_power_of_2
from .launches import BoundExperts, bind_gemm, empty_slots
from .problem import problems
from .routing import FusedRouter
from .rows import plain_rows
from .tiles import shared_tiles

VALUES_IN_A_LOAD = 8  # of 16 bits each


class SharedGemms(NamedTuple):
    """The shared expert's two GEMMs, in tiles that fit inside the routed experts' launches."""

    width: int
    up: BoundGemm
    down: BoundGemm
    slots: Slots


def _bind_shared(block: Block, routed: Shape, profile: Profile, tiles: Tiles) -> SharedGemms | None:
    """Bind the block's shared expert, if it has one. Its result is weighed only if it has its own gate."""
    if block.shared is None:
        return None
    shape = Shape.of(block.shared, 1, DTYPES[routed.dtype])
    own_tiles = shared_tiles(tiles, routed, shape, profile)
    assert own_tiles is not None, "planning offers no such kernel"
    up_problem, down_problem = problems(shape, 0, profile, fp8_activations=False)
    up = bind_gemm(block.shared, own_tiles.up, up_problem)
    down = bind_gemm(block.shared, own_tiles.down, down_problem, block.shared_scale)
    if block.shared_gate is None:
        down = down._replace(stage=down.stage._replace(WEIGHTED=tl.constexpr(False)))
    return SharedGemms(shape.width, up, down, empty_slots(top_k=1, count=1, expert_map=None))


def _shared_calls(
    shared: SharedGemms, x: torch.Tensor, shares: torch.Tensor | None, out: torch.Tensor
) -> tuple[SharedCall, SharedCall]:
    """Return the shared expert's part in each GEMM. `shares` is what its own gate gives each token."""
    middle = plain_rows(x.new_empty((len(x), shared.width)))
    down_slots = shared.slots
    if shares is not None:
        down_slots = down_slots._replace(weights=shares, weight_strides=(1, 0))
    up = SharedCall(shared.up, shared.slots, plain_rows(x), middle)
    down = SharedCall(shared.down, down_slots, middle, plain_rows(out))
    return up, down


class BoundBlock:
    """All of a block's arguments but the tokens and the scratch memory. It serves decode only."""

    def __init__(
        self,
        experts: Experts,
        block: Block,
        routing: Routing,
        arrivals: torch.Tensor,
        shape: Shape,
        profile: Profile,
        tiles: Tiles,
    ) -> None:
        self.block = block
        self.arrivals = arrivals
        self.shape = shape
        self.profile = profile
        self.await_stores = profile.await_stores
        self.gate_sizes = {tokens: self._gate_sizes(tokens) for tokens in range(1, DECODE_TOKENS + 1)}
        self.router = FusedRouter(routing)
        self.routed = BoundExperts(experts, shape, profile, tiles, scale=block.routed_scale)
        self.shared = _bind_shared(block, shape, profile, tiles)

    def __call__(
        self,
        x: torch.Tensor,
        logits: torch.Tensor | None,
        bias: torch.Tensor | None,
        padding: torch.Tensor | None,
    ) -> BlockResult:
        launches, result = self.launches(x, logits, bias, padding)
        launch.run(launches, x.device)
        return result

    def launches(
        self,
        x: torch.Tensor,
        logits: torch.Tensor | None,
        bias: torch.Tensor | None = None,
        padding: torch.Tensor | None = None,
    ) -> tuple[list[Launch], BlockResult]:
        """List one call's launches, with the tensors that they will fill."""
        tokens = len(x)
        if tokens > DECODE_TOKENS:
            raise ValueError(f"a fused block got {tokens} tokens, and takes {DECODE_TOKENS}; run it unfused")
        gate = self.block.gate
        if gate is not None:
            logits = x.new_empty((tokens, len(gate.weight)), dtype=gate.logits_dtype)
        assert logits is not None, "a block with no gate must be given its logits"
        shares = None
        if self.block.shared_gate is not None:
            shares = x.new_empty((tokens,), dtype=torch.float32)

        router = self.router.launch(logits, bias, padding)
        if gate is not None or shares is not None:
            router = self._with_gates(router, x, shares)
        result = BlockResult(
            x.new_empty(x.shape), router.arguments["weights"], router.arguments["ids"], logits
        )
        shared = _shared_calls(self.shared, x, shares, result.out) if self.shared else None
        return list(self.routed.launches(x, result.weights, result.ids, result.out, router, shared)), result

    def gemm_launches(self, tokens: int) -> list[Launch]:
        """List the launches that take long to compile, on tensors that are never read."""
        if self.profile.interpreted:
            return []
        x = self.arrivals.new_empty((tokens, self.shape.hidden), dtype=DTYPES[self.shape.dtype])
        launches, _ = self.launches(x, x.new_empty((tokens, self.shape.id_count)))
        return [each for each in launches if each.gemm]

    def _with_gates(self, router: Launch, x: torch.Tensor, shares: torch.Tensor | None) -> Launch:
        """Turn the router's launch into one that first multiplies the gates."""
        gate = self.block.gate
        rows = len(gate.weight) if gate else 0
        gates = Gates(
            weight=gate.weight if gate else None,
            stride=gate.weight.stride(0) if gate else 0,
            bias=gate.bias if gate else None,
            shared=self.block.shared_gate,
            shares=shares,
            ROWS=tl.constexpr(rows),
        )
        sizes = self.gate_sizes[len(x)]
        row_tiles = cdiv(rows, sizes["BLOCK_ROWS"]) + (shares is not None)
        grid = (row_tiles, cdiv(len(x), sizes["BLOCK_TOKENS"]))
        own = dict(x=plain_rows(x), gates=gates, arrivals=self.arrivals, AWAIT_STORES=self.await_stores)
        no_schedule = dict(slots=(), into=(), BINS=0, BLOCK=0)
        return Launch(gate_and_route, grid, router.arguments | own | no_schedule | sizes)

    def _gate_sizes(self, tokens: int) -> dict[str, int]:
        """Choose the gate's tile. Few rows to a program spread it over the card. A wave routes a token."""
        if self.profile.interpreted:  # it pays for each program and each step
            depth = min(1024, next_power_of_2(self.shape.hidden))
            return dict(BLOCK_TOKENS=min(16, next_power_of_2(tokens)), BLOCK_ROWS=64, BLOCK_K=depth)
        waves = 1 if tokens == 1 else 4
        depth = self.profile.wave * VALUES_IN_A_LOAD
        return dict(BLOCK_TOKENS=waves, BLOCK_ROWS=max(2, waves), BLOCK_K=depth, num_warps=waves)
