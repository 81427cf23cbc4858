"""Put a rank's share of a layer's experts where vllm-gguf-plugin's method keeps them."""

import functools

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm_gguf_plugin.quantization.utils import MMVQ_QUANT_TYPES

from ....ops.formats import GgufPair, GgufWeight
from ....ops.formats.gguf import GGML_TYPES, PLAIN_TYPES
from ....ops.formats.gguf.codebooks import GRIDS, codebook
from ...vllm.loading.owning import left_as_loaded
from ...vllm.loading.share import experts_here
from ...vllm.upstream.features import Mode, obstacle
from ...vllm.upstream.layer import options_of_experts
from ...vllm.upstream.methods import is_owned
from ..file import GgufFile
from .compare import bias_of, compare_with_file


def check_experts(file: GgufFile, index: int, names: set[str], layer: RoutedExperts) -> None:
    """Refuse tensors that do not fit the layer, and take it from that plugin's kernels if they cannot run it.

    `names` are the file's tensors of experts in layer `index`.
    """
    if layer.expert_map_manager.num_fused_shared_experts:
        raise ValueError(
            "GGUF's shared experts cannot be fused; unset VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"
        )
    _check_shapes(file, index, names, layer)
    _check_whole_blocks(file, index, layer)
    reason = _beyond_that_plugin(file, index, layer)
    if reason and not is_owned(layer):
        found = obstacle(Mode.OWNED, options_of_experts(layer))
        if found:
            raise ValueError(
                f"only the plugin's kernels run GGUF experts with {reason}, "
                f"and {found.reason}; {found.way_out}"
            )
        left_as_loaded(layer.quant_method, owned=True)


def _check_shapes(file: GgufFile, index: int, names: set[str], layer: RoutedExperts) -> None:
    config = layer.moe_config
    gate, up, down = file.expert_tensors(index)
    width = config.intermediate_size_per_partition * config.tp_size
    rows = 2 * width if gate == up else width
    shapes: dict[str, tuple[int, ...]] = {
        gate: (config.num_experts, rows, config.hidden_dim),
        up: (config.num_experts, rows, config.hidden_dim),
        down: (config.num_experts, config.hidden_dim, width),
    }
    if config.has_bias:
        shapes |= {bias_of(name): shape[:2] for name, shape in shapes.items()}
    for name in sorted(names | shapes.keys()):
        if file.tensor(name).shape != shapes.get(name):
            raise file.fault(
                f"has {name} of shape {file.tensor(name).shape}, where the model has "
                f"{shapes.get(name, 'none')}; convert it again"
            )


def _check_whole_blocks(file: GgufFile, index: int, layer: RoutedExperts) -> None:
    config = layer.moe_config
    width = config.intermediate_size_per_partition
    down = file.expert_tensors(index)[2]
    kind = file.expert_types(index)[2]
    block = GGML_TYPES[kind].block_values
    if width % block:
        raise ValueError(
            f"{config.tp_size} ranks would each hold {width} columns of {down}, which splits {kind}'s "
            f"blocks of {block}; pass --enable-expert-parallel, or use fewer ranks"
        )


def _beyond_that_plugin(file: GgufFile, index: int, layer: RoutedExperts) -> str:
    """Return what vllm-gguf-plugin's kernels would fail on or ignore in this layer, or nothing."""
    gate, up, down = (file.tensor(name).kind for name in file.expert_tensors(index))
    for kind in (gate, down):
        # For any other type it loops over the tokens and reads their ids back, which breaks a capture.
        if kind not in MMVQ_QUANT_TYPES:
            return kind.name
    features = {
        f"gate and up in {gate.name} and {up.name}": gate != up,
        "expert parallelism": layer.use_ep,
        "LoRA": layer.moe_config.is_lora_enabled,
        "biases": layer.moe_config.has_bias,
        "a clamp": layer.swiglu_limit is not None,
    }
    return next((name for name, is_present in features.items() if is_present), "")


def expert_bytes(file: GgufFile, index: int, layer: RoutedExperts) -> int:
    """Return the size of this rank's share."""
    config = layer.moe_config
    whole = sum(file.tensor(name).nbytes for name in set(file.expert_tensors(index)))
    return whole * config.num_local_experts // config.num_experts // config.tp_size


class _Share:
    """This rank's part of one layer's tensors: some of the experts, or some of each one's width."""

    def __init__(self, file: GgufFile, index: int, layer: RoutedExperts) -> None:
        config = layer.moe_config
        row_of_expert = experts_here(layer)
        self.file = file
        self.experts = sorted(row_of_expert, key=row_of_expert.__getitem__)
        self.rank = config.tp_rank
        self.ranks = config.tp_size
        self.alternates = layer.activation.value == "swigluoai"  # gate's and up's rows, as in gpt-oss
        gate, up, self.down = file.expert_tensors(index)
        width = config.intermediate_size_per_partition
        gate_start = self.rank * width
        up_start = gate_start + self.ranks * width if gate == up else gate_start
        self.halves = [(gate, slice(gate_start, gate_start + width)), (up, slice(up_start, up_start + width))]

    def joined(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return torch.stack([gate, up], 2 if self.alternates else 1).flatten(1, 2)

    def gate_and_up(self) -> list[torch.Tensor]:
        return [self.file.stored(name, (self.experts, rows)) for name, rows in self.halves]

    def down_table(self) -> torch.Tensor:
        share = self.file.tensor(self.down).byte_shape[2] // self.ranks
        columns = slice(self.rank * share, (self.rank + 1) * share)
        return self.file.stored(self.down, (self.experts, slice(None), columns))

    def gate_up_bias(self) -> torch.Tensor:
        gate, up = (self.file.decoded(bias_of(name))[self.experts, rows] for name, rows in self.halves)
        return self.joined(gate, up)

    def down_bias(self) -> torch.Tensor:
        bias = self.file.decoded(bias_of(self.down))[self.experts]
        return bias.zero_() if self.rank else bias  # the ranks' results are summed


def load_experts(file: GgufFile, index: int, layer: RoutedExperts) -> None:
    share = _Share(file, index, layer)
    gate_type, up_type, down_type = file.expert_types(index)
    device = layer.w13_qweight_type.device
    gate, up = share.gate_and_up()
    if gate_type == up_type:
        layer.ggml_pair = None
        gate_up = _typed(share.joined(gate, up), gate_type)
    else:
        layer.ggml_pair = gate_type, up_type, layer.moe_config.hidden_dim, share.alternates
        gate_up = GgufPair.of(GgufWeight(gate, gate_type), GgufWeight(up, up_type), share.alternates).data
    keep(layer, "w13_qweight", gate_up, device)
    keep(layer, "w2_qweight", _typed(share.down_table(), down_type), device)
    _note_type(layer.w13_qweight_type, file.tensor(share.halves[0][0]).kind)
    _note_type(layer.w2_qweight_type, file.tensor(share.down).kind)
    if layer.moe_config.has_bias:
        keep(layer, "w13_bias", share.gate_up_bias(), device)
        keep(layer, "w2_bias", share.down_bias(), device)
    for kind in (gate_type, up_type, down_type):
        keep_codebook(layer, kind, device)
    layer.compare_with_file = functools.partial(compare_with_file, file, index, layer)


def _typed(table: torch.Tensor, kind: str) -> torch.Tensor:
    return table.view(PLAIN_TYPES[kind]) if kind in PLAIN_TYPES else table


def _note_type(parameter: torch.nn.Parameter, type_id: int) -> None:
    """That plugin keeps a type as the attribute of a parameter with no storage, and vLLM asks for storage."""
    vars(parameter)["weight_type"] = int(type_id)
    if isinstance(parameter, torch.nn.UninitializedParameter):
        parameter.materialize((1,), dtype=torch.uint8)


def keep(layer: torch.nn.Module, name: str, table: torch.Tensor, device: torch.device) -> None:
    """Make a table the layer's parameter. A reload is in place, because a captured graph has its address."""
    held = getattr(layer, name, None)
    if held is not None and not torch.nn.parameter.is_lazy(held):
        held.data.copy_(table)
        return
    in_host_memory = getattr(layer, "home_of_tables", None)  # if its experts are offloaded
    table = in_host_memory(table) if in_host_memory else table.to(device)
    layer.register_parameter(name, torch.nn.Parameter(table, requires_grad=False))


def keep_codebook(layer: torch.nn.Module, kind: str, device: torch.device) -> None:
    """As a buffer, a type's codebook comes back after a deep sleep."""
    if kind in GRIDS:
        layer.register_buffer(f"codebook_{kind}", codebook(kind, device), persistent=False)
