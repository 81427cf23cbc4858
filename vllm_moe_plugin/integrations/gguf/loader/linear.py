"""Dense matrices that stay packed.

vLLM's loader fuses and shards them as usual, but it is given each row's address in the file, not its values.
What arrives in the module's `weight` says which rows this rank needs, and in which order.
"""

import functools
import itertools
from typing import Any

import torch
from gguf import GGMLQuantizationType
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm_gguf_plugin.quantization.linear import _fused_mul_mat_gguf

from .... import settings
from ....ops.backends.linear import PackedMatrix, Product
from ....ops.backends.prepared import BACKENDS
from ....ops.formats import GgufWeight
from ....ops.measure.contest import Clock
from ....ops.measure.linear import OURS, race
from ....runners import Platform, platform_on
from ..file import GgufFile
from .experts import keep, keep_codebook

THEIRS = "vllm-gguf-plugin"
ROWS_PER_TENSOR = 1 << 32
_winners: dict[object, dict[int, str]] = {}  # layers share a few shapes


def row_addresses(file: GgufFile, name: str) -> torch.Tensor:
    """Return a column with an address for each row of a tensor: the tensor's number from 1, and the row's.

    No address is 0, so a 0 in a module's `weight` is a row that the file left out.
    """
    number = list(file.tensors).index(name) + 1
    rows = torch.arange(file.tensor(name).shape[0])
    return (number * ROWS_PER_TENSOR + rows)[:, None]


class PackedLinear(LinearMethodBase):
    """The method of one module. Each run of rows in one ggml type is a part, held as `packed_N`."""

    def __init__(self, module_key: str) -> None:
        self.module_key = module_key  # from its name as it was built; vLLM may move it afterwards
        self.kinds: list[GGMLQuantizationType] = []  # of each part
        self.matrices: list[PackedMatrix] = []

    def packed_parts(self, layer: torch.nn.Module) -> list[GgufWeight]:
        """Return this rank's matrix as tables of one expert, `[1, rows, bytes]`, in the order of its rows.

        They are views of the layer's parameters, and a reload writes into them. Neighbouring rows of one type
        are one part: so `gate_up_proj` is a single table of gate's rows and then up's if both have one type,
        and two tables if not. The list is empty until the rows are read. A matrix that is decoded as it loads
        has a plain `weight` and vLLM's own method, not this one.
        """
        return [
            GgufWeight(layer.get_parameter(f"packed_{part}").data[None], kind.name)
            for part, kind in enumerate(self.kinds)
        ]

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
    ) -> None:
        """Make a parameter that vLLM's loader fills with the addresses of this rank's rows in the file."""
        self.column_ranks = input_size // input_size_per_partition
        self.dtype = params_dtype

        def load(parameter: torch.Tensor, addresses: torch.Tensor, *shard: Any, **named: Any) -> None:
            # Where the ranks split the columns, each takes one.
            weight_loader(parameter, addresses.expand(-1, self.column_ranks), *shard, **named)

        addresses = torch.zeros(sum(output_partition_sizes), 1, dtype=torch.int64)
        layer.weight = torch.nn.Parameter(addresses, requires_grad=False)
        vars(layer.weight).update(input_dim=1, output_dim=0, weight_loader=load)

    def read(self, layer: Any, file: GgufFile) -> bool:
        """Read the rows whose addresses have arrived. Return False if the file left one out."""
        addresses = layer.weight.flatten().cpu()
        is_padded = isinstance(layer, VocabParallelEmbedding)
        needed = layer.shard_indices.num_org_elements if is_padded else len(addresses)
        if not addresses[:needed].all():
            return False
        addresses = addresses.where(addresses > 0, addresses[0])  # the padding repeats the first row
        pieces = self._pieces(layer, file, addresses)
        self.kinds = []
        for kind, run in itertools.groupby(pieces, lambda piece: piece[0]):
            rows = torch.cat([rows for _, rows in run])
            keep(layer, f"packed_{len(self.kinds)}", rows, layer.weight.device)
            keep_codebook(layer, kind.name, layer.weight.device)
            self.kinds.append(kind)
        return True

    def _pieces(
        self, layer: Any, file: GgufFile, addresses: torch.Tensor
    ) -> list[tuple[GGMLQuantizationType, torch.Tensor]]:
        """Return the type and the bytes of each run of rows that come from one tensor."""
        names = list(file.tensors)
        rank = layer.tp_rank if self.column_ranks > 1 else 0
        numbers, counts = (addresses // ROWS_PER_TENSOR).unique_consecutive(return_counts=True)
        pieces = []
        for number, run in zip(numbers.tolist(), addresses.split(counts.tolist()), strict=True):
            name = names[number - 1]
            share = file.tensor(name).byte_shape[1] // self.column_ranks
            columns = slice(rank * share, (rank + 1) * share)
            rows = (run % ROWS_PER_TENSOR).numpy()
            pieces.append((file.tensor(name).kind, file.stored(name, (rows, columns))))
        return pieces

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.matrices:  # a reload was in place, and a graph holds these
            return
        for number, part in enumerate(self.packed_parts(layer)):
            matrix = self._with_best_kernels(part)
            layer.register_buffer(f"row_{number}", matrix.row, persistent=False)
            self.matrices.append(matrix)

    def _with_best_kernels(self, part: GgufWeight) -> PackedMatrix:
        platform = platform_on(part.data.device)
        backend = BACKENDS[platform.choose_backend(settings.backend())]
        matrix = PackedMatrix(part.data[0], part.ggml_type, backend, self.dtype)
        products: dict[str, Product] = {OURS: matrix.ours}
        if matrix.data.is_cuda:
            kind = GGMLQuantizationType[part.ggml_type]
            products[THEIRS] = functools.partial(_fused_mul_mat_gguf, qweight=matrix.data, qweight_type=kind)
        case = part.ggml_type, part.shape, self.dtype, backend.name
        if case not in _winners:
            _winners[case] = _raced(matrix.table, products, self.dtype, platform)
        for edge, name in _winners[case].items():
            if name != OURS:
                matrix.others[edge] = products.get(name, matrix.decoded)
        return matrix

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        parts = [matrix(x.reshape(-1, x.shape[-1])) for matrix in self.matrices]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        out = joined.unflatten(0, x.shape[:-1])
        return out if bias is None else out + bias

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        """Refuse to act as an embedding. vLLM wants an output matrix's method to have one."""
        raise NotImplementedError("a packed output matrix is no embedding")


def _raced(
    table: GgufWeight, products: dict[str, Product], dtype: torch.dtype, platform: Platform
) -> dict[int, str]:
    """Return the winner of each range, or "" where only decoding by torch is left."""
    config = get_current_vllm_config()
    # No graph can be captured in sleep mode's memory pool.
    is_timed = platform.can_time() and len(products) > 1 and not config.model_config.enable_sleep_mode
    standings = race(table, products, dtype, Clock(platform.device) if is_timed else None)
    matrices = f"for {table.ggml_type} matrices of {list(table.shape[1:])}"
    faults = [
        fault for each in standings.values() for who, fault in each.faults.items() if who.subject == OURS
    ]
    wrong = next((fault for fault in faults if fault.error is None), None)
    if wrong and (settings.is_forced() or settings.is_flagged(config.additional_config)):
        raise settings.PluginError(
            f"moe plugin: {matrices}, the plugin's kernel is {wrong.reason}. Drop --plugins moe and "
            f"{settings.BACKEND} to serve them by other kernels, and report this."
        )
    if faults:
        settings.logger.warning(
            "moe plugin: %s, the plugin's kernel is dropped: %s", matrices, (wrong or faults[0]).reason
        )
    winners = {edge: each.ranked[0].subject if each.ranked else "" for edge, each in standings.items()}
    lost = {edge: name or "torch" for edge, name in winners.items() if name != OURS}
    if lost:
        settings.logger.info(
            "moe plugin: %s, other kernels serve up to these token counts: %s", matrices, lost
        )
    return winners
