"""Dense matrices that stay packed.

vLLM's loader fuses and shards them as usual, but it is given each row's place in the file, not its values.
What arrives says which rows this rank needs, in which order.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm_gguf_plugin.quantization.linear import _fused_mul_mat_gguf

from .... import settings
from ....ops.backends.linear import PackedMatrix, Product
from ....ops.backends.prepared import BACKENDS
from ....ops.formats.gguf.codebooks import GRIDS, codebook
from ....ops.measure.linear import OURS, race
from ....runners import platform_on
from ...gguf.file import GgufFile
from ...gguf.header import Tensor
from .experts import keep

THEIRS, ROW_BITS = "vllm-gguf-plugin", 32
_winners: dict[object, dict[int, str]] = {}  # layers share a few shapes


def places_of(file: GgufFile, name: str) -> torch.Tensor:
    """A column of numbers, none of which is zero."""
    return (list(file.tensors).index(name) + 1 << ROW_BITS) + torch.arange(file.tensor(name).shape[0])[
        :, None
    ]


class PackedLinear(LinearMethodBase):
    kinds: Sequence[Any] = ()  # of each run of rows that have one ggml type

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
    ) -> None:
        self.ways, self.dtype = input_size // input_size_per_partition, params_dtype

        def load(parameter: torch.Tensor, places: torch.Tensor, *shard: Any, **named: Any) -> None:
            weight_loader(parameter, places.expand(-1, self.ways), *shard, **named)

        layer.weight = torch.nn.Parameter(
            torch.zeros(sum(output_partition_sizes), 1, dtype=torch.int64), False
        )
        vars(layer.weight).update(input_dim=1, output_dim=0, weight_loader=load)

    def read(self, layer: Any, file: GgufFile) -> bool:
        """False if the file left a row out. Rows that pad a vocabulary repeat the first."""
        names, places = list(file.tensors), layer.weight.flatten().cpu()
        if not places[: getattr(getattr(layer, "shard_indices", None), "num_org_elements", None)].all():
            return False
        places, pieces = places.where(places > 0, places[0]), []
        numbers, counts = (places >> ROW_BITS).unique_consecutive(return_counts=True)
        for number, own in zip(numbers.tolist(), places.split(counts.tolist()), strict=True):
            stored = file.tensor(name := names[number - 1])
            index = (own % (1 << ROW_BITS)).numpy(), self._columns(stored, layer)
            pieces.append((stored.kind, file.stored(name, index).view(torch.uint8)))
        runs = [(kind, list(run)) for kind, run in itertools.groupby(pieces, lambda piece: piece[0])]
        self.kinds = self.kinds or [kind for kind, _ in runs]
        if self.kinds != [kind for kind, _ in runs]:
            raise file.fault(f"has {name} in another type than the model has; restart to serve it")
        for part, (kind, run) in enumerate(runs):
            keep(layer, f"packed_{part}", torch.cat([rows for _, rows in run]), layer.weight.device)
            if kind.name in GRIDS:  # as a buffer, it comes back after a deep sleep
                layer.register_buffer(
                    f"codebook_{kind.name}", codebook(kind.name, layer.weight.device), False
                )
        return True

    def _columns(self, stored: Tensor, layer: Any) -> slice:
        share, rank = stored.data.shape[1] // self.ways, layer.tp_rank if self.ways > 1 else 0
        return slice(rank * share, (rank + 1) * share)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(self, "matrices"):  # a reload was in place, and a graph holds these
            return
        platform = platform_on(layer.weight.device)
        backend, self.matrices = BACKENDS[platform.choose_backend(settings.backend())], []
        for part, kind in enumerate(self.kinds):
            matrix = PackedMatrix(getattr(layer, f"packed_{part}").data, kind.name, backend, self.dtype)
            layer.register_buffer(f"row_{part}", matrix.row, persistent=False)
            products: dict[str, Product] = {OURS: matrix.ours}
            if matrix.data.is_cuda:
                products[THEIRS] = functools.partial(
                    _fused_mul_mat_gguf, qweight=matrix.data, qweight_type=kind
                )
            if (key := (kind, matrix.table.shape, self.dtype, backend.name)) not in _winners:
                _winners[key] = race(matrix.table, products, self.dtype, platform.can_time())
                if lost := {edge: name or "torch" for edge, name in _winners[key].items() if name != OURS}:
                    said = "moe plugin: for %s matrices of %s, other kernels serve these token counts: %s"
                    settings.logger.info(said, kind.name, matrix.table.shape[1:], lost)
            for edge, name in _winners[key].items():
                if name != OURS:
                    matrix.others[edge] = products.get(name, matrix.decoded)
            self.matrices.append(matrix)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        parts = [matrix(x.reshape(-1, x.shape[-1])) for matrix in self.matrices]
        out = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).unflatten(0, x.shape[:-1])
        return out if bias is None else out + bias

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        """vLLM wants an output matrix's method to have one."""
        raise NotImplementedError("a packed output matrix is no embedding")
