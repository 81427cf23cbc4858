"""This runs a packed matrix outside any MoE layer, as a table of one expert."""

import functools
import weakref
from collections.abc import Callable

import torch

from ..formats import GgufWeight
from .base import Backend, projection_edge
from .prepared import BACKENDS, fingerprint

Product = Callable[[torch.Tensor], torch.Tensor]
_bound: "weakref.WeakValueDictionary[object, PackedMatrix]" = weakref.WeakValueDictionary()


class PackedMatrix:
    """This multiplies tokens `[n, K]` by the transpose of a matrix in a ggml type, uint8 `[N, bytes]`."""

    def __init__(self, data: torch.Tensor, ggml_type: str, backend: Backend, dtype: torch.dtype) -> None:
        self.data = data
        self.table = GgufWeight(data[None], ggml_type)
        self.backend = backend
        self._project = backend.prepare_projection(self.table, None, dtype, backend.describe(data.device))
        self.row = data.new_zeros((1, 1), dtype=torch.int32)  # every token's expert
        # A view takes as long to make as a small product, so those for recent numbers of tokens are kept.
        self._rows_for = functools.lru_cache(maxsize=16)(self.row.expand)
        # For each range of token counts that another kernel has won, by the range's last count.
        self.others: dict[int, Product] = {}
        _bound[fingerprint([data])] = self

    def ours(self, x: torch.Tensor) -> torch.Tensor:
        """Multiply with the back end's kernels."""
        return self._project(x, self._rows_for(x.shape[0], 1))

    def decoded(self, x: torch.Tensor) -> torch.Tensor:
        """Multiply in torch, after decoding the whole matrix."""
        return x @ self.table.decode(0, x.dtype).T

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return _op(x, self.data, self.table.ggml_type, self.table.shape[1], self.backend.name)
        tokens = x.shape[0]
        if not tokens:
            return x.new_empty((0, len(self.data)))
        if not self.others:
            return self.ours(x)
        return self.others.get(projection_edge(tokens), self.ours)(x)


@torch.library.custom_op("vllm_moe::packed_linear", mutates_args=())
def _op(x: torch.Tensor, data: torch.Tensor, ggml_type: str, rows: int, backend: str) -> torch.Tensor:
    """Multiply under a compiler, which passes only tensors. `data` finds its matrix again."""
    matrix = _bound.get(fingerprint([data]))
    if matrix is None:
        matrix = PackedMatrix(data, ggml_type, BACKENDS[backend], x.dtype)
    return matrix(x)


@_op.register_fake
def _empty_product(
    x: torch.Tensor, data: torch.Tensor, ggml_type: str, rows: int, backend: str
) -> torch.Tensor:
    return x.new_empty((x.shape[0], rows))
