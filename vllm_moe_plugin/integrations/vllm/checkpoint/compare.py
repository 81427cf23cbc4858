"""Stop start-up, or a reload, unless each layer's tables say what its checkpoint said."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from ....ops import Experts
from ....ops.checks import Unsupported
from ....settings import PluginError, logger
from .. import stored
from ..describe import experts_of
from .watch import Sample, Watch, experts_here, own_rows, span_of, watch_of

# Of the sampled rows' length. vLLM may round values and scales to the model's dtype, or quantise them anew.
ROUNDED, REQUANTISED = 0.01, 0.08
GGUF = "_moe_plugin_compare"  # where a layer from a GGUF file keeps the function that compares it


class Mismatch(PluginError):
    def __init__(self, layer: Any, what: str) -> None:
        super().__init__(
            f"moe plugin: {layer.layer_name} does not equal its checkpoint: {what}. vLLM's own kernels would "
            "read the same tables. Check the download and its config.json; if both are whole, report this."
        )


def layers_of(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, RoutedExperts)]


@contextlib.contextmanager
def first_load(model: torch.nn.Module) -> Iterator[None]:
    """Round a loader's `load_weights`."""
    watched = [(watch, layer) for layer in layers_of(model) if (watch := watch_of(layer))]
    for watch, layer in watched:
        watch.mark(layer)
    yield
    for watch, layer in watched:
        watch.find_marks(layer)


@torch.no_grad()
def compare(model: torch.nn.Module) -> None:
    layers = layers_of(model)
    for reason, count in Counter(map(_why_not_compared, layers)).items():
        what = f"are not compared with the checkpoint: {reason}" if reason else "equal the checkpoint"
        logger.info("moe plugin: %d/%d layers %s", count, len(layers), what)


def _why_not_compared(layer: Any) -> str:
    """Raises Mismatch."""
    watch = watch_of(layer)
    try:
        if watch is not None:
            _check_filled(layer, watch)
        experts = experts_of(layer)
        if GGUF in vars(layer):
            vars(layer).pop(GGUF)(experts)
            return ""
        if watch is None or not watch.shapes:
            return (watch and watch.unseen) or "this loader does not pass the file's tensors to the layer"
        if not watch.unseen:
            for (expert, role), sample in watch.samples.items():
                _check_order(layer, watch, expert, role)
                _check_values(layer, experts, expert, role, sample)
        return watch.unseen
    except Unsupported as error:
        return str(error)
    finally:
        if watch is not None:
            watch.serving = {each.data_ptr() for each in layer.parameters()}
            watch.marked.clear()
            watch.forget()


def _check_filled(layer: Any, watch: Watch) -> None:
    here = experts_here(layer)
    for name, row in watch.unwritten:
        expert = next(expert for expert, own in here.items() if own == row)
        raise Mismatch(layer, f"{name} of expert {expert} was never written, or only in part")
    if watch.unseen or not watch.shapes:
        return
    for (role, ending), shapes in watch.shapes.items():
        (usual, _), *others = Counter(
            shapes[each].numel() for each in here if each in shapes
        ).most_common() or [(0, 0)]
        if others:
            odd = next(each for each in here if each in shapes and shapes[each].numel() != usual)
            raise Mismatch(
                layer,
                f"the {role} {ending} of expert {odd} has shape {list(shapes[odd])}, unlike the others'",
            )
    if not watch.in_new_memory and watch.serving:
        return  # an update in place may leave some experts as they were
    gated, fused = layer.moe_config.is_act_and_mul, any(role == "gate_up" for role, _ in watch.shapes)
    roles = {"w13": ["gate_up"] if fused else ["gate", "up"] if gated else ["gate"], "w2": ["down"]}
    biases = ["w13_bias", "w2_bias"] if any(ending == "bias" for _, ending in watch.shapes) else []
    for name in (*watch.expected_names(layer), *biases):
        prefix, _, ending = name.partition("_")
        missing = [
            (role, each) for role in roles[prefix] for each in here if each not in watch.shapes[role, ending]
        ]
        if missing and name in watch.marked:  # yet it was written
            watch.unseen = "the model writes some of its tensors itself"
        elif missing:
            raise Mismatch(
                layer, "the {0} {ending} of expert {1} was never loaded".format(*missing[0], ending=ending)
            )


def _check_order(layer: Any, watch: Watch, expert: int, role: str) -> None:
    """The file's own names say which matrix is which."""
    if role != "up" or (expert, "gate") not in watch.samples:
        return
    gate, up = watch.samples[expert, "gate"], watch.samples[expert, "up"]
    by_name = f".{getattr(layer, 'ckpt_gate_proj_name', 'gate_proj')}." in up.name != gate.name
    if by_name or (gate.name == up.name and "gate_up" in up.name and up.address < gate.address):
        raise Mismatch(layer, f"the gate's rows of {up.name} were loaded as the up projection")


def _check_values(layer: Any, experts: Experts, expert: int, role: str, sample: Sample) -> None:
    if not sample.total or any(each not in sample.tensors for each in _endings(layer, role)):
        return  # an update in place of only some tensors
    name = (
        f"{sample.name or f'the {role} matrix of expert {expert}'} (with {', '.join(sorted(sample.tensors))})"
    )
    own, row = own_rows(layer, role, sample.total), experts_here(layer)[expert]
    rows = range(max(own.start, sample.rows.start), min(own.stop, sample.rows.stop))
    if not rows:
        return  # this rank holds only padding
    kept = slice(rows.start - sample.rows.start, rows.stop - sample.rows.start)
    try:
        expected = stored.decoded(sample.tensors, sample.convention, len(sample.rows))[kept]
    except RuntimeError as error:
        raise Mismatch(layer, f"the tensors of {name} do not fit each other ({error})") from error
    weight, (_, hidden, width) = experts.matrices[role == "down"], experts.matrices[1].shape
    first = rows.start - own.start + (width if role == "up" else 0)
    if role == "down":
        columns, sizes = span_of(layer, expected.shape[1]), (sample.total, expected.shape[1])
        expected = expected[:, columns.start : columns.stop]
    else:
        sizes = expected.shape[1], sample.total // (2 if role == "gate_up" else 1)
    config, local = layer.moe_config, len(span_of(layer, sizes[1]))
    if (
        sizes[0] not in (hidden, config.hidden_dim_unpadded)
        or local > width
        or sizes[1] > config.intermediate_size
    ):
        wanted = f"{config.hidden_dim_unpadded} and {config.intermediate_size}"
        raise Mismatch(
            layer, f"{name} has a hidden size of {sizes[0]} and a width of {sizes[1]}, for {wanted}"
        )

    found = weight.decode_rows(row, range(first, first + len(rows)))
    if role == "down":  # whatever the other tables hold past this rank's width, this must cancel it
        expected = torch.nn.functional.pad(expected, (0, width - local))
    check_close(layer, name, found[:, : expected.shape[1]], expected, _limit(layer, weight, role, sample))
    bias = experts.down_bias if role == "down" else experts.gate_up_bias
    if "bias" in sample.tensors and bias is not None:
        once = role != "down" or config.tp_rank == 0  # the ranks' results are summed
        wanted_bias = sample.tensors["bias"][kept].float()
        check_close(
            layer,
            f"the bias of {name}",
            bias[row, first : first + len(rows)],
            wanted_bias if once else 0 * wanted_bias,
        )


def _endings(layer: Any, role: str) -> list[str]:
    prefix = "w2" if role == "down" else "w13"
    names = watch_of(layer).expected_names(layer)  # type: ignore[union-attr]
    return [name.partition("_")[2] for name in names if name.partition("_")[0] == prefix]


def _limit(layer: Any, weight: Any, role: str, sample: Sample) -> float:
    """vLLM quantises a plain checkpoint, and merges gate's and up's scales. vllm-gaudi rescales all FP8."""
    scale = next((sample.tensors[name] for name in stored.SCALES if name in sample.tensors), None)
    data = next(sample.tensors[name] for name in stored.DATA if name in sample.tensors)
    if weight.format.is_dense or data.dtype in (torch.uint8, torch.int32):
        return ROUNDED
    merged = scale is not None and scale.dim() < 2 and scale.numel() == 1 and role != "down"
    return REQUANTISED if scale is None or merged or hasattr(layer, "moe_op") else ROUNDED


def check_close(
    layer: Any, name: str, found: torch.Tensor, expected: torch.Tensor, limit: float = ROUNDED
) -> None:
    # Under fp16's smallest normal number, rounding is no longer relative.
    floor = torch.finfo(layer.moe_config.in_dtype).smallest_normal * expected.numel() ** 0.5
    known = expected.isfinite()
    difference = torch.where(known, found.cpu().double() - expected, 0).norm()
    error = float(difference / torch.where(known, expected.double(), 0).norm().clamp(min=floor))
    if not error <= limit:
        raise Mismatch(layer, f"{name} was loaded with an error of {error:.3g}, and the limit is {limit:g}")
