"""Stop start-up, or a reload, if a layer's tables do not say what its checkpoint said.

What cannot be told either way is "not compared", with the reason, and stops nothing.
"""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe import RoutedExperts

from .....ops import Experts
from .....ops.checks import Unsupported
from .....ops.formats import Weight
from .....settings import logger
from ...upstream.describe import experts_of
from ...upstream.layer import Extended, ending_of
from ...upstream.methods import entry_for, method_of
from .. import stored
from ..share import experts_here, own_rows, span_of
from .mismatch import Mismatch, mismatch
from .sampling import Sampling
from .watch import Sample, Watch

# Of the sampled rows' length. vLLM may round values and scales to the model's dtype, or quantise them anew.
ROUNDED = 0.01
REQUANTISED = 0.08
NOTHING_SEEN = "this loader does not pass the file's tensors to the layer"


def layers_of(model: torch.nn.Module) -> list[RoutedExperts]:
    """List the model's layers of experts, but for those of a class that the plugin does not extend."""
    return [each for each in model.modules() if isinstance(each, Extended)]


@torch.no_grad()
def compare(layers: Sequence[RoutedExperts]) -> None:
    """Compare each layer with what has been loaded into it since the last time. Raises Mismatch."""
    try:
        for layer in layers:
            layer.not_compared = "it, or a layer before it, differs from the checkpoint"
        for layer in layers:
            layer.not_compared = _why_not_compared(layer)
    finally:
        for layer in layers:
            _start_afresh(layer, len(layers))
    for reason, count in Counter(layer.not_compared for layer in layers).items():
        what = f"are not compared with the checkpoint: {reason}" if reason else "equal the checkpoint"
        logger.info("moe plugin: %d/%d layers %s", count, len(layers), what)


def _start_afresh(layer: RoutedExperts, layer_count: int) -> None:
    layer.sampling = Sampling(layer.sampling.position + layer_count)
    layer.compare_with_file = None
    if layer.watch is not None:
        layer.watch.serving = {each.data_ptr() for each in layer.parameters()}
        layer.watch.marked = set()
        layer.watch.forget()


def _why_not_compared(layer: RoutedExperts) -> str:
    try:
        _compare_layer(layer)
    except Mismatch:
        raise
    except Unsupported as error:
        return str(error)
    except Exception as error:
        logger.debug("moe plugin: cannot compare %s", layer.layer_name, exc_info=error)
        return f"the plugin cannot decode the file's tensors ({type(error).__name__}: {error})"
    return ""


def _compare_layer(layer: RoutedExperts) -> None:
    """Compare one layer with its samples of the checkpoint.

    Raises Mismatch, or Unsupported if it cannot tell.
    """
    watch = layer.watch
    if watch is not None and watch.shapes and not watch.unseen:
        _check_numbers(layer, watch)
        _check_shapes(layer, watch)
        _check_all_came(layer, watch)
    experts = experts_of(layer)
    if layer.compare_with_file is not None:
        layer.compare_with_file(experts)
        return
    if watch is None or watch.unseen or not watch.shapes:
        raise Unsupported((watch and watch.unseen) or NOTHING_SEEN)
    whole = {key: sample for key, sample in watch.samples.items() if _is_whole(watch, key[1], sample)}
    if not whole:
        raise Unsupported("the update did not bring all the tensors of a sampled matrix")
    for (expert, role), sample in whole.items():
        if role == "up" and (expert, "gate") in whole:
            _check_order(layer, whole[expert, "gate"], sample)
        _check_values(layer, experts, expert, role, sample)


def _check_numbers(layer: RoutedExperts, watch: Watch) -> None:
    """Check that each expert got its own tensors.

    A model may number a layer's experts from any start, but must keep their order.
    """
    if len(watch.renumbered) > 1:
        first, second = list(watch.renumbered.values())[:2]
        raise mismatch(
            layer.layer_name, f"{first} and {second} were not loaded in the order of their numbers"
        )


def _check_shapes(layer: RoutedExperts, watch: Watch) -> None:
    here = experts_here(layer)
    for (role, ending), shapes in watch.shapes.items():
        sizes = {expert: shapes[expert].numel() for expert in here if expert in shapes}
        counts = Counter(sizes.values())
        if len(counts) > 1:
            odd = min(sizes, key=lambda expert: counts[sizes[expert]])
            what = f"the {role} {ending} of expert {odd} has shape {list(shapes[odd])}, unlike the others'"
            raise mismatch(layer.layer_name, what)


def _check_all_came(layer: RoutedExperts, watch: Watch) -> None:
    if watch.serving and not watch.in_new_memory:
        return  # an update in place may leave some experts as they were
    if any(role == "gate_up" for role, _ in watch.shapes):
        first_roles = ["gate_up"]
    else:
        first_roles = ["gate", "up"] if layer.moe_config.is_act_and_mul else ["gate"]
    here = experts_here(layer)
    for name in watch.needed:
        ending = ending_of(name)
        for role in first_roles if name.startswith("w13_") else ["down"]:
            missing = [expert for expert in here if expert not in watch.shapes.get((role, ending), ())]
            if missing and name in watch.marked:  # yet it was written
                raise Unsupported("the model writes some of its tensors itself")
            if missing:
                raise mismatch(
                    layer.layer_name, f"the {role} {ending} of expert {missing[0]} was never loaded"
                )


def _is_whole(watch: Watch, role: str, sample: Sample) -> bool:
    prefix = "w2_" if role == "down" else "w13_"
    endings = {ending_of(name) for name in watch.needed if name.startswith(prefix)} - {"bias"}
    return sample.total > 0 and endings <= sample.tensors.keys()


def _check_order(layer: RoutedExperts, gate: Sample, up: Sample) -> None:
    """Check that gate and up have not changed places.

    The file's own names say which matrix is which. In a tensor that holds both, the gate comes first.
    """
    if gate.name == up.name:
        is_swapped = "gate_up" in up.name and up.address < gate.address
    else:
        is_swapped = f".{layer.ckpt_gate_proj_name}." in up.name
    if is_swapped:
        raise mismatch(layer.layer_name, f"the gate's rows of {up.name} were loaded as the up projection")


def _check_values(layer: RoutedExperts, experts: Experts, expert: int, role: str, sample: Sample) -> None:
    matrix = sample.name or f"the {role} matrix of expert {expert}"
    name = f"{matrix} (with {', '.join(sorted(sample.tensors))})"
    own = own_rows(layer, role, sample.total)
    rows = range(max(own.start, sample.rows.start), min(own.stop, sample.rows.stop))
    if not rows:
        return  # this rank holds only padding
    kept = slice(rows.start - sample.rows.start, rows.stop - sample.rows.start)
    expected = stored.decoded(sample.tensors, sample.convention, len(sample.rows))[kept]

    is_down = role == "down"
    width = experts.matrices[1].shape[2]
    if is_down:
        _check_sizes(layer, experts, name, sample.total, expected.shape[1])
        columns = span_of(layer, expected.shape[1])
        # Whatever the other tables hold past this rank's width, zeros here must cancel it.
        expected = F.pad(expected[:, columns.start : columns.stop], (0, width - len(columns)))
    else:
        _check_sizes(layer, experts, name, expected.shape[1], sample.total // (2 if role == "gate_up" else 1))

    weight = experts.matrices[1 if is_down else 0]
    row = experts_here(layer)[expert]
    first = rows.start - own.start + (width if role == "up" else 0)
    found = weight.decode_rows(row, range(first, first + len(rows)))[:, : expected.shape[1]]
    check_close(layer, name, found, expected, *_allowance(layer, weight, row, role, sample))

    bias = experts.down_bias if is_down else experts.gate_up_bias
    if "bias" in sample.tensors and bias is not None:
        expected_bias = sample.tensors["bias"][kept].float()
        if is_down and layer.moe_config.tp_rank > 0:  # the ranks' results are summed
            expected_bias = torch.zeros_like(expected_bias)
        check_close(layer, f"the bias of {name}", bias[row, first : first + len(rows)], expected_bias)


def _check_sizes(layer: RoutedExperts, experts: Experts, name: str, hidden: int, width: int) -> None:
    """Check that the layer has the file's sizes.

    `hidden` and `width` are the file's. vLLM would pad a smaller matrix in silence.
    """
    config = layer.moe_config
    _, padded_hidden, own_width = experts.matrices[1].shape
    fits = len(span_of(layer, width)) <= own_width and width <= config.intermediate_size
    if hidden not in (padded_hidden, config.hidden_dim_unpadded) or not fits:
        raise mismatch(
            layer.layer_name,
            f"{name} has a hidden size of {hidden} and a width of {width}, for "
            f"{config.hidden_dim_unpadded} and {config.intermediate_size}",
        )


def _allowance(
    layer: RoutedExperts, weight: Weight, row: int, role: str, sample: Sample
) -> tuple[float, float]:
    """Return the limit of the error, and the size of a value under which that limit stops shrinking."""
    scales = weight.fp8_scales
    if scales is None:
        # A scale may fall under the dtype's normal numbers while the largest code times it does not.
        codes = 2**weight.format.bits if weight.format.bits else 1
        return ROUNDED, codes * torch.finfo(layer.moe_config.in_dtype).smallest_normal
    scale = next((sample.tensors[name] for name in stored.SCALES if name in sample.tensors), None)
    shares_gates_scale = scale is not None and scale.dim() < 2 and scale.numel() == 1 and role != "down"
    is_on_gaudi = hasattr(layer, "moe_op")  # vllm-gaudi rescales all FP8
    if not (entry_for(method_of(layer)).online or shares_gates_scale or is_on_gaudi):
        return ROUNDED, 0.0
    # FP8 flushes values that are small beside those with which they share a scale.
    return REQUANTISED, float(scales.grid[row].float().max()) * torch.finfo(weight.data.dtype).smallest_normal


def check_close(
    layer: RoutedExperts,
    name: str,
    found: torch.Tensor,
    expected: torch.Tensor,
    limit: float = ROUNDED,
    least_value: float = 0.0,
) -> None:
    """Raise Mismatch unless the two differ by at most that share of the expected values' length."""
    # Under fp16's smallest normal number, rounding is no longer relative.
    least_value = max(least_value, torch.finfo(layer.moe_config.in_dtype).smallest_normal)
    known = expected.isfinite()
    difference = torch.where(known, found.cpu().double() - expected, 0).norm()
    length = torch.where(known, expected.double(), 0).norm().clamp(min=least_value * expected.numel() ** 0.5)
    error = float(difference / length)
    if not error <= limit:
        what = f"{name} was loaded with an error of {error:.3g}, and the limit is {limit:g}"
        raise mismatch(layer.layer_name, what)
