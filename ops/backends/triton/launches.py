"""Experts bound to a pair of tiles: scratch memory, and the list of launches for one call."""

from collections.abc import Iterable, Iterator

import torch

from ...checks import DTYPES
from ...formats.device import Target, as_constants, constexpr
from ...spec import Experts, Shape
from ..base import Tile, Tiles
from . import launch
from .cards import Profile
from .forms import FORMS
from .kernels.operands import Rows, Slots, Stage
from .launch import BoundGemm, Call, Launch, SharedCall, cdiv, next_power_of_2
from .problem import MATRIX_SIDE, Problem, problems
from .rows import fp8_rows, plain_rows, quantize_launch
from .scheduling import empty_schedule, schedule_launches

# Longer batches run in pieces, which bounds the scratch memory.
MAX_TOKENS = 16384
# On AMD, Triton compiles a kernel again for a tensor that is any larger.
MAX_SCRATCH_BYTES = (1 << 31) - 1
MAX_GRID_ROWS = 65535


def empty_slots(
    top_k: int, count: int, expert_map: torch.Tensor | None, entries: torch.Tensor | None = None
) -> Slots:
    """Describe the slots of a layer with `count` experts on this rank. Each call adds its ids and weights."""
    return Slots(
        ids=None,
        id_strides=(),
        weights=None,
        weight_strides=(),
        expert_map=expert_map,
        map_stride=0 if expert_map is None else expert_map.stride(0),
        TOP_K=constexpr(top_k),
        CHOICES=constexpr(next_power_of_2(top_k)),
        ID_COUNT=constexpr(count if expert_map is None else len(expert_map)),
        EXPERTS=constexpr(count),
        entries=entries,
    )


class BoundExperts:
    """This holds all of a call's arguments but the tokens and the scratch memory.

    `entries` says where each expert lies, if the tables are a pool's. `scale` multiplies the result.
    """

    def __init__(
        self,
        experts: Experts,
        shape: Shape,
        profile: Profile,
        tiles: Tiles,
        entries: torch.Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        self.experts = experts
        self.shape = shape
        self.tiles = tiles
        self.slots = empty_slots(shape.top_k, shape.experts, experts.expert_map, entries)
        up, down = problems(shape, 0, profile, tiles.fp8_activations)
        self.up = bind_gemm(experts, tiles.up, up)
        self.down = bind_gemm(experts, tiles.down, down, scale)
        # The heights of the row tiles that the schedule must list: none, one or both GEMMs'.
        self.heights = [tile.BLOCK_M for tile in (tiles.up, tiles.down) if FORMS[tile.form].scheduled]
        self.most_tokens = self._most_tokens()

    def _most_tokens(self) -> int:
        """Return the longest batch that runs in one piece. It is a multiple of 16."""
        middle_bytes = self.shape.width * DTYPES[self.shape.dtype].itemsize
        result_bytes = FORMS[self.tiles.down.form].row_bytes(self.tiles.down, self.down.problem)
        most_slots = MAX_SCRATCH_BYTES // max(middle_bytes, result_bytes)
        if len(self.heights) < 2:  # with no schedule, a grid has a row for each slot
            most_slots = min(most_slots, MAX_GRID_ROWS)
        tokens = most_slots // self.shape.top_k // 16 * 16
        return min(MAX_TOKENS, max(16, tokens))

    def __call__(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        out: torch.Tensor | None = None,
        router: Launch | None = None,
    ) -> torch.Tensor:
        """Run the experts on a batch, and return `out`.

        A `router` fills the weights and ids. It has yet to run, so it can share the schedule's launch.
        """
        out = x.new_empty(x.shape) if out is None else out
        if x.shape[0] <= self.most_tokens:
            launch.run(self.launches(x, weights, ids, out, router), x.device)
            return out
        if router is not None:
            launch.run([router], x.device)
        split_tensors = [tensor.split(self.most_tokens) for tensor in (x, weights, ids, out)]
        for piece in zip(*split_tensors, strict=True):
            launch.run(self.launches(*piece), x.device)
        return out

    def launches(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        out: torch.Tensor,
        router: Launch | None = None,
        shared: tuple[SharedCall, SharedCall] | None = None,
    ) -> Iterator[Launch]:
        """List one call's launches. `shared` is the shared expert's part in each of the two GEMMs."""
        up, down, scheduling = self._calls(weights, ids, router)
        if shared is not None:
            up = up._replace(shared=shared[0])
            down = down._replace(shared=shared[1])
        yield from scheduling
        # `middle` is the activations between the two GEMMs.
        if self.tiles.fp8_activations:
            middle = fp8_rows(up.slot_count, self.experts.matrices[1])
            yield from self._first_gemm_in_fp8(up, x, middle)
        else:
            middle = self._middle(x, up)
            yield from FORMS[self.tiles.up.form].launches(up, plain_rows(x), middle)
        yield from FORMS[self.tiles.down.form].launches(down, middle, plain_rows(out))

    def _first_gemm_in_fp8(self, call: Call, x: torch.Tensor, middle: Rows) -> Iterator[Launch]:
        """Round `x` to FP8, multiply it, and leave the result in `middle`, also in FP8."""
        form = FORMS[self.tiles.up.form]
        rounded = fp8_rows(x.shape[0], self.experts.matrices[0])
        yield quantize_launch(plain_rows(x), rounded)
        if self._quantises_its_outputs(middle):
            yield from form.launches(call, rounded, middle)
        else:
            unrounded = self._middle(x, call)
            yield from form.launches(call, rounded, unrounded)
            yield quantize_launch(unrounded, middle, call.slots)

    def first_launches(self, x: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> list[Launch]:
        """List the launches of the first GEMM alone, with a row of `out` for each slot."""
        unread_weights = ids.view(torch.float32)
        up, _, scheduling = self._calls(unread_weights, ids, None)
        return [*scheduling, *FORMS[self.tiles.up.form].launches(up, plain_rows(x), plain_rows(out))]

    def _calls(
        self, weights: torch.Tensor, ids: torch.Tensor, router: Launch | None
    ) -> tuple[Call, Call, Iterable[Launch]]:
        """Return the two GEMMs' calls, and the launches that must come before them."""
        tokens = ids.shape[0]
        slots = self.slots._replace(
            ids=ids, id_strides=ids.stride(), weights=weights, weight_strides=weights.stride()
        )
        up = Call(self.up, slots, tokens)
        down = Call(self.down, slots, tokens)
        if not self.heights:
            routing = [] if router is None else [router]
            return up, down, routing
        schedule = empty_schedule(slots, tokens, (self.heights[0], self.heights[-1]))
        up = up._replace(order=schedule.order, row_tiles=schedule.up_tiles)
        down = down._replace(order=schedule.order, row_tiles=schedule.down_tiles)
        return up, down, schedule_launches(slots, tokens, schedule, router)

    def gemm_launches(self, tokens: int) -> list[Launch]:
        """List the GEMMs' launches for that many tokens, to compile but not to run.

        A GEMM's kernel takes seconds to compile. The others are few, and layers share them.
        """
        if self.up.problem.profile.interpreted:
            return []
        tokens = min(tokens, self.most_tokens)
        like = self.experts.matrices[0].data
        x = like.new_empty((tokens, self.shape.hidden), dtype=DTYPES[self.shape.dtype])
        ids = like.new_empty((tokens, self.shape.top_k), dtype=torch.int32)
        return [each for each in self.launches(x, ids.view(torch.float32), ids, x) if each.gemm]

    def _middle(self, x: torch.Tensor, call: Call) -> Rows:
        return plain_rows(x.new_empty((call.slot_count, self.shape.width)))

    def _quantises_its_outputs(self, middle: Rows) -> bool:
        """Tell whether the first GEMM can round its own results to FP8, which saves a launch.

        That takes a static scale, or a program that holds all the values under one scale. Smaller groups
        would allow it too, but they slow the second GEMM.
        """
        if middle.STATIC:
            return True
        outputs = self.up.stage.OUTPUTS.value
        group = middle.SCALE_COLUMNS.value  # 0 for one scale a row
        row_has_one_scale = group == 0 or self.shape.width <= group
        return outputs == group or (row_has_one_scale and outputs >= self.shape.width)


def bind_gemm(experts: Experts, tile: Tile, problem: Problem, scale: float = 1.0) -> BoundGemm:
    """Work out all of one GEMM's arguments that do not depend on the tokens."""
    profile = problem.profile
    form = FORMS[tile.form]
    first = problem.first
    weight = experts.matrices[0 if first else 1]
    bias = experts.gate_up_bias if first else experts.down_bias
    takes_routing_weights = experts.weight_on_input if first else not experts.weight_on_input
    outputs = tile.BLOCK_N // problem.parts
    padded_rows = max(MATRIX_SIDE, tile.BLOCK_N) if form.uses_matrix_instructions else tile.BLOCK_N
    stage = Stage(
        source=None,
        matrix=weight.matrix(_loader_target(tile, problem)),
        bias=bias,
        bias_strides=(0, 0) if bias is None else bias.stride(),
        target=None,
        activation=as_constants(experts.nonlinearity),
        FIRST=constexpr(first),
        WEIGHTED=constexpr(takes_routing_weights),
        BLOCK_M=constexpr(tile.BLOCK_M),
        BLOCK_N=constexpr(padded_rows),
        BLOCK_K=constexpr(tile.BLOCK_K),
        OUTPUTS=constexpr(outputs),
        PARTS=constexpr(problem.parts),
        SPLIT_K=constexpr(tile.split_k),
        NO_PINGPONG=constexpr(profile.arch == "gfx942" and tile.num_stages > 1 and not tile.pingpong),
        LANES=constexpr(tile.num_warps * profile.wave),
        SCALE=constexpr(float(scale)),
    )
    _, steps = form.depth_and_steps(tile, problem)
    column_tiles = cdiv(problem.gemm.outputs // problem.parts, outputs)
    options = _compiler_options(tile, profile)
    return BoundGemm(tile, problem, stage, column_tiles=column_tiles, steps=steps, options=options)


def _loader_target(tile: Tile, problem: Problem) -> Target:
    """Tell the weights' loader what it may count on."""
    profile = problem.profile
    # RDNA 4 multiplies in FP8, but Triton widens it there in software, at twice our loader's length.
    widens_by_hand = profile.family == "rdna" and not problem.fp8_activations
    return Target(
        operands=DTYPES[problem.shape.dtype],
        native_fp8=None if widens_by_hand else profile.fp8,
        amd=profile.is_amd or profile.interpreted,
        native_fp4=profile.native_fp4,
        non_temporal=tile.non_temporal,
        pipelined=tile.num_stages > 1,
        packed_dots=FORMS[tile.form].uses_packed_dots(tile, problem),
    )


def _compiler_options(tile: Tile, profile: Profile) -> dict[str, int]:
    """Return the tile's options that this card's compiler takes."""
    options = dict(num_warps=tile.num_warps, num_stages=tile.num_stages)
    if profile.is_amd:
        options.update(waves_per_eu=tile.waves_per_eu, kpack=tile.kpack)
    if profile.family == "cdna":
        options["matrix_instr_nonkdim"] = tile.matrix_instr_nonkdim
    return options
