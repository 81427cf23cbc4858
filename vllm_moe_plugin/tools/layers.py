"""A model's distinct MoE layers, as one rank would hold them on a given device."""

import argparse
import importlib.util
from collections import Counter
from concurrent.futures import BrokenExecutor
from dataclasses import replace

from ..ops.measure.samples import MODELS, block_of, in_format, shared_in_format
from ..ops.spec import Shape
from ..plan.platform import Platform
from ..plan.record import LayerRecord
from ..runners import Gaudi
from . import child
from .config import located
from .output import progress
from .question import Built, Layer, Question


class Model:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options, self.dp = name, options, getattr(options, "dp", 1)
        self.tp = options.ep // self.dp if options.ep > 1 else options.tp
        if options.ep > 1 and (options.ep % self.dp or options.tp not in (1, self.tp)):
            raise ValueError(
                f"--ep is {options.ep}, --tp is {options.tp} and --dp is {self.dp}; vLLM spreads experts "
                "over all ranks, so --ep must be their product"
            )
        self.source = "" if name in MODELS else located(name)

    def built(self, platform: Platform, format: str | None = None, card_bytes: int = 0) -> Built:
        if self.source:
            built = _ask(self._question(platform, bool(format), card_bytes))
        else:
            shape, routing = MODELS[self.name]
            shape = in_format(shape, self.options.dtype or shape.dtype)
            shape = replace(shape, experts=shape.experts + (getattr(self.options, "eplb", None) or 0))
            shape = _split(shape, self.tp * self.dp, self.options.ep)
            record = LayerRecord.plain(shape, routing, routing.scoring == "sigmoid")
            if self.dp == 1:
                record = replace(record, block=block_of(self.name, shape, self.tp))
            if getattr(self.options, "eplb", None) is not None:
                record = LayerRecord(replace(record.work, distinct=False), None, "vLLM's")
            built = Built([Layer(record)])
        if getattr(self.options, "inc", False):
            if format or not isinstance(platform, Gaudi):
                raise ValueError("--inc stands for FP8 on a Gaudi; drop it, or name a Gaudi and no --format")
            return built._replace(layers=[_under_inc(layer, platform) for layer in built.layers])
        if not format:
            return built
        # The other weights' format is not known, so neither is the memory.
        return Built([_in_format(layer, format, platform) for layer in built.layers])

    def records(self, platform: Platform, format: str | None = None) -> list[LayerRecord]:
        layers = Counter(self.built(platform, format).layers)
        records = list(dict.fromkeys(replace(each.record, offloaded=False) for each in layers if each.record))
        if not records:
            raise ValueError(f"every MoE layer of {self.name} is left to vLLM: {next(iter(layers)).reason}")
        return records

    def _question(self, platform: Platform, unquantised: bool, card_bytes: int) -> Question:
        options, device = self.options, platform.profile.name
        return Question(
            name=self.name,
            model=self.source,
            device=device,
            on_rocm=device.startswith("gfx"),
            card_bytes=card_bytes,
            tp=self.tp,
            dp=self.dp,
            ep=options.ep > 1,
            dtype=options.dtype or "",
            unquantised=unquantised,
            trust_remote_code=options.trust_remote_code,
            lora=getattr(options, "lora", False),
            redundant_experts=getattr(options, "eplb", None),
            aiter=getattr(options, "aiter", False),
            max_model_len=getattr(options, "max_model_len", None) or 0,
            host_bytes=getattr(options, "host_memory", 0) << 30,
        )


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
    """INC's op calls the static FP8 overload."""
    if (record := _in_format(layer, "fp8", platform).record) is None:
        return layer
    return replace(layer, record=replace(record, work=replace(record.work, static_scales=True)))


def _ask(question: Question) -> Built:
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError(name="vllm")
    arch = question.device if question.on_rocm else "gfx942"
    with progress() as bar:
        bar.add_task(f"Building {question.name} with vLLM", total=None)
        try:
            with child.started(arch, question.card_bytes, question.aiter) as process:
                built = process.submit(child.answer, question).result()
        except BrokenExecutor:
            raise ValueError(
                f"the process that builds {question.name} was killed; free some memory"
            ) from None
    if not built.layers:
        raise ValueError(
            f"{question.name} is dense, or has none of vLLM's MoE layers; pass a mixture-of-experts model"
        )
    return built
