"""Experts bound to a pair of tiles: scratch memory, and the list of launches for one call."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import triton.language as tl

from ...checks import DTYPES
from ...formats.device import Target, as_constants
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
const = tl.constexpr


def empty_slots(top_k: int, count: int, expert_map: torch.Tensor | None, entries: Any = None) -> Slots:
    """With no ids or weights yet."""
    return Slots(
        ids=None,
        id_strides=(),
        weights=None,
        weight_strides=(),
        expert_map=expert_map,
        map_stride=0 if expert_map is None else expert_map.stride(0),
        TOP_K=const(top_k),
        CHOICES=const(next_power_of_2(top_k)),
        ID_COUNT=const(count if expert_map is None else len(expert_map)),
        EXPERTS=const(count),
        entries=entries,
    )


class BoundExperts:
    """All of a call's arguments but the tokens and the scratch memory."""

    def __init__(
        self,
        experts: Experts,
        shape: Shape,
        profile: Profile,
        tiles: Tiles,
        entries: torch.Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        self.experts, self.shape, self.tiles = experts, shape, tiles
        self.slots = empty_slots(shape.top_k, shape.experts, experts.expert_map, entries)
        up, down = problems(shape, 0, profile, tiles.fp8_activations)
        self.up = bind_gemm(experts, tiles.up, up)
        self.down = bind_gemm(experts, tiles.down, down, scale)
        forms = FORMS[tiles.up.form], FORMS[tiles.down.form]
        self.heights = [
            tile.BLOCK_M for tile, form in zip((tiles.up, tiles.down), forms, strict=True) if form.scheduled
        ]
        row_bytes = max(shape.width * DTYPES[shape.dtype].itemsize, forms[1].row_bytes(tiles.down, down))
        # With no schedule, a grid has a row for each slot.
        most_slots = min(MAX_SCRATCH_BYTES // row_bytes, 1 << 31 if len(self.heights) == 2 else MAX_GRID_ROWS)
        self.most_tokens = min(MAX_TOKENS, max(16, most_slots // shape.top_k // 16 * 16))

    def __call__(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        out: torch.Tensor | None = None,
        router: Launch | None = None,
    ) -> torch.Tensor:
        """`router` will fill the weights and ids. It has yet to run, so can share the schedule's launch."""
        out = x.new_empty(x.shape) if out is None else out
        if x.shape[0] <= self.most_tokens:
            launch.run(self.launches(x, weights, ids, out, router), x.device)
            return out
        if router is not None:
            launch.run([router], x.device)
        for piece in zip(*(each.split(self.most_tokens) for each in (x, weights, ids, out)), strict=True):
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
        tokens = x.shape[0]
        up, down, scheduling = self._calls(weights, ids, router)
        if shared is not None:
            up = up._replace(shared=shared[0])
            down = down._replace(shared=shared[1])
        yield from scheduling
        first, source = FORMS[self.tiles.up.form], plain_rows(x)
        if not self.tiles.fp8_activations:
            middle = self._middle(x, up)
            yield from first.launches(up, source, middle)
        else:
            rounded = fp8_rows(tokens, self.experts.matrices[0])
            middle = fp8_rows(up.slot_count, self.experts.matrices[1])
            yield quantize_launch(source, rounded)
            if self._quantises_its_outputs(middle):
                yield from first.launches(up, rounded, middle)
            else:
                yield from first.launches(up, rounded, wide := self._middle(x, up))
                yield quantize_launch(wide, middle, up.slots)
        yield from FORMS[self.tiles.down.form].launches(down, middle, plain_rows(out))

    def first_launches(self, x: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> list[Launch]:
        """The first GEMM alone, with a row of `out` for each slot."""
        up, _, scheduling = self._calls(ids.view(torch.float32), ids, None)  # it reads no weight
        return [*scheduling, *FORMS[self.tiles.up.form].launches(up, plain_rows(x), plain_rows(out))]

    def _calls(
        self, weights: torch.Tensor, ids: torch.Tensor, router: Launch | None
    ) -> tuple[Call, Call, Iterable[Launch]]:
        """With the launches that must come before them."""
        tokens = ids.shape[0]
        slots = self.slots._replace(
            ids=ids, id_strides=ids.stride(), weights=weights, weight_strides=weights.stride()
        )
        up, down = Call(self.up, slots, tokens), Call(self.down, slots, tokens)
        if not self.heights:
            return up, down, [] if router is None else [router]
        found = empty_schedule(slots, tokens, (self.heights[0], self.heights[-1]))
        up = up._replace(order=found.order, row_tiles=found.up_tiles)
        down = down._replace(order=found.order, row_tiles=found.down_tiles)
        return up, down, schedule_launches(slots, tokens, found, router)

    def gemm_launches(self, tokens: int) -> list[Launch]:
        """To be compiled only. A GEMM's kernel takes seconds, and the others are few and shared."""
        if self.up.problem.profile.interpreted:
            return []
        tokens, like = min(tokens, self.most_tokens), self.experts.matrices[0].data
        x = like.new_empty((tokens, self.shape.hidden), dtype=DTYPES[self.shape.dtype])
        ids = like.new_empty((tokens, self.shape.top_k), dtype=torch.int32)
        return [each for each in self.launches(x, ids.view(torch.float32), ids, x) if each.gemm]

    def _middle(self, x: torch.Tensor, call: Call) -> Rows:
        return plain_rows(x.new_empty((call.slot_count, self.shape.width)))

    def _quantises_its_outputs(self, middle: Rows) -> bool:
        """Only if a program holds all the values under one scale. Smaller groups slow the second GEMM."""
        outputs, group = self.up.stage.OUTPUTS.value, middle.SCALE_COLUMNS.value
        whole_row = outputs >= self.shape.width and self.shape.width <= (group or outputs)
        return bool(middle.STATIC) or outputs == group or whole_row


def bind_gemm(experts: Experts, tile: Tile, problem: Problem, scale: float = 1.0) -> BoundGemm:
    """Work out all of one GEMM's arguments that do not depend on the tokens."""
    profile = problem.profile
    first = problem.first
    target = Target(
        operands=DTYPES[problem.shape.dtype],
        # RDNA4 multiplies in FP8, but Triton widens it there in software, at twice our loader's length.
        native_fp8=profile.fp8 if problem.fp8_activations or profile.family != "rdna" else None,
        amd=profile.is_amd or profile.interpreted,
        native_fp4=profile.native_fp4,
        non_temporal=tile.non_temporal,
        pipelined=tile.num_stages > 1,
        packed_dots=FORMS[tile.form].uses_packed_dots(tile, problem),
    )
    bias, outputs = experts.gate_up_bias if first else experts.down_bias, tile.BLOCK_N // problem.parts
    stage = Stage(
        source=None,
        matrix=experts.matrices[0 if first else 1].matrix(target),
        bias=bias,
        bias_strides=(0, 0) if bias is None else bias.stride(),
        target=None,
        activation=as_constants(experts.nonlinearity),
        FIRST=const(first),
        WEIGHTED=const(first == experts.weight_on_input),
        BLOCK_M=const(tile.BLOCK_M),
        BLOCK_N=const(tile.BLOCK_N if tile.BLOCK_M == 1 else max(MATRIX_SIDE, tile.BLOCK_N)),
        BLOCK_K=const(tile.BLOCK_K),
        OUTPUTS=const(outputs),
        PARTS=const(problem.parts),
        SPLIT_K=const(tile.split_k),
        NO_PINGPONG=const(profile.arch == "gfx942" and tile.num_stages > 1 and not tile.pingpong),
        LANES=const(tile.num_warps * profile.wave),
        SCALE=const(float(scale)),
    )
    options = dict(num_warps=tile.num_warps, num_stages=tile.num_stages)
    if profile.is_amd:
        options.update(waves_per_eu=tile.waves_per_eu, kpack=tile.kpack)
    if profile.family == "cdna":
        options["matrix_instr_nonkdim"] = tile.matrix_instr_nonkdim
    _, steps = FORMS[tile.form].depth_and_steps(tile, problem)
    column_tiles = cdiv(problem.gemm.outputs // problem.parts, outputs)
    return BoundGemm(tile, problem, stage, column_tiles=column_tiles, steps=steps, options=options)
