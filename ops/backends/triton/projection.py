"""One grouped GEMM alone: the experts' first, with no activation."""

from dataclasses import replace

import torch

from ...formats import DenseWeight, Weight
from ...spec import Activation, Experts, Shape
from ..base import DECODE_TOKENS, projection_edge
from . import launch
from .cards import Profile
from .launches import BoundExperts
from .problem import MATRIX_SIDE
from .tiles import default_tiles


class _FirstGemm(Experts):
    """These experts have no activation function, which `Experts` does not offer to users."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "nonlinearity", Activation("identity", gated=False, interleaved=False))


class Projection:
    """A projection multiplies tokens by chosen matrices of one table, and adds their bias."""

    def __init__(
        self, table: Weight, bias: torch.Tensor | None, dtype: torch.dtype, profile: Profile
    ) -> None:
        count, outputs, depth = table.shape
        # Experts need a second matrix. This one takes no memory.
        never_run = DenseWeight(table.data.new_zeros((), dtype=dtype).expand(count, depth, outputs))
        self.experts = _FirstGemm(table, never_run, gated=False, gate_up_bias=bias)
        self.profile = profile
        self._bound: dict[tuple[int, int], BoundExperts] = {}  # by token count and top_k

    def bound_for(self, x: torch.Tensor, top_k: int) -> BoundExperts:
        """Return the table bound to the tiles for this batch's range of token counts."""
        tokens = projection_edge(len(x))
        if (tokens, top_k) not in self._bound:
            shape = Shape.of(self.experts, top_k, x.dtype)
            planned = tokens
            if shape.experts == 1 and tokens <= DECODE_TOKENS:
                # A lone matrix is cut into narrow tiles to fill the card, and tall ones would then spill.
                planned = min(tokens, MATRIX_SIDE)
            tiles = replace(default_tiles(shape, planned, self.profile), fp8_activations=False)
            self._bound[tokens, top_k] = BoundExperts(self.experts, shape, self.profile, tiles)
        return self._bound[tokens, top_k]

    def __call__(self, x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Return each slot's product, [n * k, N], from `x`, [n, K], and the table's `rows`, [n, k]."""
        top_k = rows.shape[1]
        bound = self.bound_for(x, top_k)
        out = x.new_empty((rows.numel(), self.experts.matrices[0].shape[1]))
        most = bound.most_tokens
        for piece in zip(x.split(most), rows.split(most), out.split(most * top_k), strict=True):
            launch.run(bound.first_launches(*piece), x.device)
        return out
