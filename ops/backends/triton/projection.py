"""One grouped GEMM alone: the experts' first, with no activation."""

from dataclasses import replace

import torch

from ...formats import DenseWeight, Weight
from ...spec import Activation, Experts, Shape
from ..base import projection_edge
from . import launch
from .cards import Profile
from .launches import BoundExperts
from .tiles import default_tiles


class _FirstGemm(Experts):
    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "nonlinearity", Activation("identity", gated=False, interleaved=False))


class Projection:
    def __init__(
        self, table: Weight, bias: torch.Tensor | None, dtype: torch.dtype, profile: Profile
    ) -> None:
        count, outputs, depth = table.shape
        never_run = DenseWeight(table.data.new_zeros((), dtype=dtype).expand(count, depth, outputs))
        self.experts, self.profile = _FirstGemm(table, never_run, gated=False, gate_up_bias=bias), profile
        self._bound: dict[tuple[int, int], BoundExperts] = {}

    def __call__(self, x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        tokens, top_k = projection_edge(len(x)), rows.shape[1]
        if (tokens, top_k) not in self._bound:
            shape = Shape.of(self.experts, top_k, x.dtype)
            tiles = replace(default_tiles(shape, tokens, self.profile), fp8_activations=False)
            self._bound[tokens, top_k] = BoundExperts(self.experts, shape, self.profile, tiles)
        out = x.new_empty((rows.numel(), self.experts.matrices[0].shape[1]))
        most = self._bound[tokens, top_k].most_tokens
        for piece in zip(x.split(most), rows.split(most), out.split(most * top_k), strict=True):
            launch.run(self._bound[tokens, top_k].first_launches(*piece), x.device)
        return out
