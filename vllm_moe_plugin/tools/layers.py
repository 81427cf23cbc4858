"""A model's distinct MoE layers, as one rank would hold them on a given device."""

import argparse
import importlib.util
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ..ops.checks import Unsupported
from ..ops.formats.fp8 import BLOCK_SIZES, fp8_name
from ..ops.formats.integer import int_name
from ..ops.measure.samples import MODELS, in_format
from ..ops.spec import Shape, make_activation
from ..plan.record import LayerRecord, Scheme
from ..runners import Runner
from ..settings import BACKEND, HOST, HOST_ENVIRONMENT, RESIDENT
from .config import gguf_file, read_config
from .output import progress
from .schemes import is_left_unquantised, scheme_of


@dataclass(frozen=True)
class Layer:
    record: LayerRecord | None
    reason: str = ""  # why there is no record
    shared_experts: bool = False
    output_scale: float = 1.0
    rounds_to: str = ""  # the activations, as the checkpoint would have them
    name: str = field(default="", compare=False)


class Built(NamedTuple):
    layers: list[Layer]
    other_weights: int = 0  # values outside the routed experts


class Model:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        if options.ep > 1 and options.tp not in (1, options.ep):
            raise ValueError(
                f"--tp is {options.tp} and --ep is {options.ep}; vLLM splits experts one way, so drop one"
            )
        self.name, self.options, self._gguf = name, options, None if name in MODELS else gguf_file(name)
        if name in MODELS:
            shape, routing = MODELS[name]
            shape = in_format(shape, options.dtype or shape.dtype)
            silu = make_activation("silu", True, False)
            record = LayerRecord(shape, silu, routing, "", routing.scoring == "sigmoid")
            self.config, self._built = {}, Built([Layer(record)])
        else:
            self.config = read_config(name)
            self._built = _inspect(name, options)

    @property
    def other_weight_bytes(self) -> int:
        """In 16 bits, unless the checkpoint's are FP8."""
        method = str((self.config.get("quantization_config") or {}).get("quant_method"))
        return self._built.other_weights * (1 if method == "fp8" else 2)

    def layers(self, runner: Runner, format: str | None = None) -> Counter[Layer]:
        """With how many the model has of each."""
        placed = (self._placed(layer, runner, format) for layer in self._built.layers)
        return Counter(
            _under_aiter(each, runner) if getattr(self.options, "aiter", False) else each for each in placed
        )

    def records(self, runner: Runner, format: str | None = None) -> list[LayerRecord]:
        layers = self.layers(runner, format)
        records = list(dict.fromkeys(layer.record for layer in layers if layer.record))
        if not records:
            raise ValueError(f"every MoE layer of {self.name} is left to vLLM: {next(iter(layers)).reason}")
        return records

    def _placed(self, layer: Layer, runner: Runner, format: str | None) -> Layer:
        if layer.record is None:
            return layer
        record = replace(layer.record, shape=_split(layer.record.shape, self.options.tp, self.options.ep))
        if self._gguf and not format:
            gate, up, down = self._gguf.expert_types(int(re.findall(r"\d+", layer.name)[0]))
            shape = replace(record.shape, up_format=gate if gate == up else f"{gate}+{up}", down_format=down)
            if shape.width % (block := shape.down.format.block_values):
                raise ValueError(
                    f"--tp {self.options.tp} leaves {shape.width} columns on a rank, which splits {down}'s "
                    f"blocks of {block}; use --ep, or fewer ranks"
                )
            return replace(layer, record=replace(record, shape=shape))
        try:
            stored = Scheme(format) if format else scheme_of(self.config)
            if stored is None or (not format and is_left_unquantised(self.config, layer.name)):
                return replace(layer, record=record)
            shape = in_format(record.shape, stored.format, runner.device.fp8)
            if not format:
                shape = _refined(_grouped(runner.as_loaded(shape, stored, self.options.tp), stored))
            record = replace(record, shape=_with_whole_blocks(shape), static_scales=stored.static_scales)
        except Unsupported as error:
            return replace(layer, record=None, reason=str(error))
        return replace(layer, record=record, rounds_to=stored.activations)


def _under_aiter(layer: Layer, runner: Runner) -> Layer:
    if (record := layer.record) is None:
        return layer
    try:
        return replace(
            layer, record=replace(record, shape=runner.under_aiter(record.shape, record.activation))
        )
    except Unsupported as error:
        return replace(layer, record=None, reason=str(error))


def _grouped(shape: Shape, scheme: Scheme) -> Shape:
    """vLLM pads MXFP4 to whole groups, and halves AWQ's, GPTQ's and Quark's until they fit."""
    if scheme.format == "mxfp4":
        return replace(shape, width=-(-shape.width // 32) * 32)
    if shape.up.format.family != "int":
        return shape
    group = math.gcd(scheme.group, shape.hidden, shape.width)
    if group < scheme.group and (group < 32 or scheme.producer == "compressed-tensors"):
        raise Unsupported(
            f"groups of {scheme.group} do not divide rows of {shape.hidden} and {shape.width}, which vLLM "
            "refuses; use a smaller --tp, or --ep"
        )
    up, down = (
        int_name(shape.up.format.bits, group if scheme.group else row) for row in (shape.hidden, shape.width)
    )
    return replace(shape, up_format=up, down_format=down)


def _split(shape: Shape, tp: int, ep: int) -> Shape:
    if ep > shape.experts:
        raise ValueError(f"--ep is {ep}, but there are {shape.experts} experts; use at most that")
    if ep > 1:
        # The first rank, which has the largest share.
        most, total = -(-shape.experts // ep), shape.experts if shape.experts % ep else 0
        return replace(shape, experts=most, ranks=round(shape.experts / most), total=total)
    if shape.width % tp:
        raise ValueError(
            f"--tp is {tp}, which does not divide the expert width {shape.width}; use a divisor or --ep"
        )
    return replace(shape, width=shape.width // tp)


def _refined(shape: Shape) -> Shape:
    """vLLM splits FP8 blocks until they divide a rank's width."""
    if not (block := shape.up.format.scale_block):
        return shape
    refined = math.gcd(block, shape.width)
    if refined not in BLOCK_SIZES:
        raise Unsupported(
            f"an expert width of {shape.width} leaves FP8 blocks of {refined}, which vLLM refuses. Serve "
            "with EP, or with --moe-backend triton, which pads them; the plugin takes either"
        )
    return replace(shape, up_format=fp8_name(refined), down_format=fp8_name(refined))


def _with_whole_blocks(shape: Shape) -> Shape:
    values = shape.up.format.block_values
    if shape.hidden % values or shape.width % values:
        raise ValueError(
            f"rows of {shape.hidden} and {shape.width} values do not both fit {shape.up_format}'s "
            f"blocks of {values}; use another --format"
        )
    return shape


def _inspect(model: str, options: argparse.Namespace) -> Built:
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError(name="vllm")
    # VLLM_PLUGINS keeps vllm-gaudi's platform out of the child.
    settings = {
        HOST: "1",
        BACKEND: "auto",
        RESIDENT: "1",
        "VLLM_PLUGINS": "moe",
        "VLLM_NO_USAGE_STATS": "1",
        **HOST_ENVIRONMENT,
    }
    with tempfile.TemporaryDirectory() as folder, progress() as bar:
        bar.add_task(f"Reading {model} with vLLM", total=None)
        answer = Path(folder, "layers")
        # The child runs in an empty folder, for Python 3.10, which has no PYTHONSAFEPATH.
        source = str(path.absolute()) if (path := Path(model).expanduser()).exists() else model
        arguments = [source, options.dtype or "", "trusted" * options.trust_remote_code, str(answer)]
        command = [sys.executable, "-m", f"{__package__}.inspect_model", *arguments]
        child = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if child.returncode < 0 and not answer.exists():
            name = signal.Signals(-child.returncode).name
            raise ValueError(
                f"the process that reads {model} was killed by {name}; check that memory is free"
            )
        found = (
            pickle.loads(answer.read_bytes()) if answer.exists() else child.stderr.strip().rpartition("\n")[2]
        )
    if isinstance(found, ValueError):
        raise found
    if isinstance(found, str):
        raise ValueError(f"vLLM cannot start here ({found}); mend its installation")
    if not found.layers:
        raise ValueError(
            f"{model} is dense, or has none of vLLM's MoE layers; pass a mixture-of-experts model"
        )
    return found
