"""A model's distinct MoE layers, as one rank would hold them on a given device."""

import argparse
import importlib.util
import math
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from typing import cast

from ..ops.measure.samples import MODELS, block_of, in_format, shared_in_format
from ..ops.spec import Shape
from ..plan.platform import Platform
from ..plan.record import LayerRecord
from ..runners import Gaudi
from . import child
from .config import located
from .output import progress
from .question import Layer, Question


class Model:
    """A MODEL argument, with the options of the verb that it was given to."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name = name
        self.options = options
        # Only some verbs have these.
        self.dp: int = getattr(options, "dp", 1)
        self.redundant_experts: int | None = getattr(options, "eplb", None)
        self.tp: int = options.ep // self.dp if options.ep > 1 else options.tp
        if options.ep > 1 and (options.ep % self.dp or options.tp not in (1, self.tp)):
            raise ValueError(
                f"--ep is {options.ep}, --tp is {options.tp} and --dp is {self.dp}; vLLM spreads experts "
                "over all ranks, so --ep must be their product"
            )
        self.source = "" if name in MODELS else located(name)  # a bare shape has none

    def layers(self, platform: Platform, format: str | None = None) -> list[Layer]:
        """Describe each MoE layer. A bare shape has one."""
        if not self.source:
            return self.converted([self._layer_of_shape()], platform, format)
        layers = ask(".inspect_model:layers_of", self.question(platform, format))
        return self.converted(cast(list[Layer], layers), platform, format)

    def records(self, platform: Platform, format: str | None = None) -> list[LayerRecord]:
        """Return the record of each distinct layer that the plugin would run."""
        layers = self.layers(platform, format)
        records = [replace(each.record, offloaded=False) for each in layers if each.record]
        if not records:
            raise ValueError(f"every MoE layer of {self.name} is left to vLLM: {layers[0].reason}")
        return list(dict.fromkeys(records))

    def converted(self, layers: list[Layer], platform: Platform, format: str | None) -> list[Layer]:
        """Return the layers as `--inc` or `--format` would have them, and refuse a model with none."""
        if not layers:
            raise ValueError(
                f"{self.name} is dense, or has none of vLLM's MoE layers; pass a mixture-of-experts model"
            )
        if getattr(self.options, "inc", False):
            if format or not isinstance(platform, Gaudi):
                raise ValueError("--inc stands for FP8 on a Gaudi; drop it, or name a Gaudi and no --format")
            return [_under_inc(layer, platform) for layer in layers]
        return [_in_format(layer, format, platform) for layer in layers] if format else layers

    def question(self, platform: Platform, format: str | None) -> Question:
        """Return what the child process needs to build this model."""
        options = self.options
        return Question(
            name=self.name,
            model=self.source,
            device=platform.profile.name,
            on_rocm=platform.profile.name.startswith("gfx"),
            tp=self.tp,
            dp=self.dp,
            ep=options.ep > 1,
            dtype=options.dtype or "",
            unquantised=bool(format),
            trust_remote_code=options.trust_remote_code,
            lora=getattr(options, "lora", False),
            redundant_experts=self.redundant_experts,
            aiter=getattr(options, "aiter", False),
        )

    def _layer_of_shape(self) -> Layer:
        shape, routing = MODELS[self.name]
        shape = in_format(shape, self.options.dtype or shape.dtype)
        shape = replace(shape, experts=shape.experts + (self.redundant_experts or 0))
        shape = _split(shape, self.tp * self.dp, self.options.ep)
        record = LayerRecord.plain(shape, routing, routing.scoring == "sigmoid")
        if self.dp == 1:
            record = replace(record, block=block_of(self.name, shape, self.tp))
        if self.redundant_experts is not None:
            record = LayerRecord(replace(record.work, distinct=False), None, "vLLM's")
        return Layer(record)


def _split(shape: Shape, tp: int, ep: int) -> Shape:
    """Return one rank's share of a shape."""
    if ep > shape.experts:
        raise ValueError(f"--ep is {ep}, but there are {shape.experts} experts; use at most that")
    if ep > 1:
        # The first rank, which has the largest share.
        most = math.ceil(shape.experts / ep)
        total = shape.experts if shape.experts % ep else 0
        return replace(shape, experts=most, ranks=round(shape.experts / most), total=total)
    if shape.width % tp:
        raise ValueError(
            f"--tp is {tp}, which does not divide the expert width {shape.width}; use a divisor or --ep"
        )
    return replace(shape, width=shape.width // tp)


def _in_format(layer: Layer, format: str, platform: Platform) -> Layer:
    if layer.record is None:
        return layer
    shape = in_format(layer.record.shape, format, platform.profile.fp8)
    values = shape.up.format.block_values
    if shape.hidden % values or shape.width % values:
        raise ValueError(
            f"rows of {shape.hidden} and {shape.width} values do not both fit {shape.up_format}'s "
            f"blocks of {values}; use another --format"
        )
    block = layer.record.block and shared_in_format(layer.record.block, shape)
    return replace(layer, record=replace(layer.record.with_shape(shape), block=block))


def _under_inc(layer: Layer, platform: Platform) -> Layer:
    """Return a layer as INC converts it: to FP8 with static scales."""
    record = _in_format(layer, "fp8", platform).record
    if record is None:
        return layer
    return replace(layer, record=replace(record, work=replace(record.work, static_scales=True)))


def ask(function: str, question: Question) -> object:
    """Return what `module:name` answers in a process that has the question's card."""
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError(name="vllm")
    arch = question.device if question.on_rocm else "gfx942"
    bar = progress()
    bar.disable = not bar.console.is_terminal  # in a log, the answer is still the first line
    with bar:
        bar.add_task(f"Building {question.name} with vLLM", total=None)
        try:
            with child.started(arch, question.card_bytes, question.aiter) as process:
                return process.submit(child.call, function, question).result()
        except BrokenExecutor:
            raise ValueError(
                f"the process that builds {question.name} was killed; free some memory"
            ) from None
