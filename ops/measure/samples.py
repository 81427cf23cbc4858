"""Random layers in any format, from a private generator, and the shapes of well-known models."""

import dataclasses
from typing import Any

import torch

from ..block import Block, BlockShape, Gate
from ..checks import DTYPES
from ..formats import Weight, format_named
from ..formats.base import Size
from ..formats.fp8 import FN, FNUZ
from ..front import route
from ..spec import Experts, Gemm, Routing, Shape, Work, make_activation

# Each shape is the experts, the hidden size, an expert's width and top_k.
MODELS = {
    "mixtral-8x7b": (Shape(8, 4096, 14336, 2), Routing(2)),
    "olmoe": (Shape(64, 2048, 1024, 8), Routing(8, renormalize=False)),
    "qwen3-30b-a3b": (Shape(128, 2048, 768, 8), Routing(8)),
    "deepseek-v3-tp8": (
        Shape(256, 7168, 256, 8),
        Routing(8, "sigmoid", num_groups=8, top_groups=4, scale=2.5),
    ),
    "qwen3.5-35b-a3b": (Shape(256, 2048, 512, 8), Routing(8)),
}
# For the models that have a shared expert: its width, and whether it has a gate of its own.
SHARED_EXPERTS = {"deepseek-v3-tp8": (256, False), "qwen3.5-35b-a3b": (512, True)}


def in_format(shape: Shape, name: str, fp8: torch.dtype | None = None) -> Shape:
    """Return the shape with both matrices in a format. FP8 takes the card's encoding, if any."""
    format = format_named(name)
    return dataclasses.replace(
        shape,
        dtype=format.plain_name if format.plain_name in DTYPES else shape.dtype,
        up_format=name,
        down_format=name,
        fp8_encoding=str(fp8 or FN) if format.is_fp8 else "",
    )


def block_of(model: str, routed: Shape, ranks: int = 1) -> BlockShape:
    """Return the block round a named model's routed experts. `ranks` split the shared expert's width."""
    block = BlockShape(gate_dtype=routed.dtype, logits_dtype=routed.dtype)
    if model not in SHARED_EXPERTS:
        return block
    width, has_gate = SHARED_EXPERTS[model]
    shared = Shape(1, routed.hidden, max(1, width // ranks), top_k=1)
    work = Work(shared, make_activation("silu", gated=True, interleaved=False))
    return shared_in_format(dataclasses.replace(block, shared=work, shared_gate=has_gate), routed)


def shared_in_format(block: BlockShape, routed: Shape) -> BlockShape:
    """Give the shared expert its usual format beside such routed experts: FP8 or 16 bits."""
    if block.shared is None:
        return block
    name = routed.up.format.plain_name if routed.up.format.is_fp8 else routed.dtype
    shape = dataclasses.replace(
        block.shared.shape,
        dtype=routed.dtype,
        up_format=name,
        down_format=name,
        fp8_encoding=routed.fp8_encoding,
    )
    return dataclasses.replace(block, shared=dataclasses.replace(block.shared, shape=shape))


class Sampler:
    """A sampler draws random tensors and layers from a seed. On the meta device it only sizes them."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        # For any other device, values are drawn on the CPU and then moved.
        self._source = self.device if self.device.type in ("cuda", "meta") else torch.device("cpu")
        self._generator: torch.Generator | None = None
        if self.device.type != "meta":
            self._generator = torch.Generator(self._source).manual_seed(seed)

    def normal(self, *size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(size, dtype=dtype, device=self._source, generator=self._generator).to(self.device)

    def logits(self, tokens: int, experts: int, skewed: bool = False) -> torch.Tensor:
        """Draw a router's logits. Skewed ones follow Zipf's law, as trained routers roughly do."""
        popularity = -torch.arange(1, experts + 1, device=self.device).log() if skewed else 0.0
        return self.normal(tokens, experts) + popularity

    def reaching(
        self, experts: Experts, routing: Routing, bias: torch.Tensor | None, count: int
    ) -> torch.Tensor:
        """Draw one token's logits over `count` ids, which choose an expert on this rank if any can."""
        is_here = experts.local(torch.arange(count, device=self.device)) >= 0
        tries = self.normal(64, count) + torch.where(is_here, 3, 0)
        _, ids = route(tries, routing, bias, "torch")
        reaches = (experts.local(ids) >= 0).any(1)
        return tries[int(reaches.int().argmax())]

    def experts(self, shape: Shape, **options: Any) -> Experts:
        """Draw experts of that shape, as the first rank holds them. `options` go to `Experts`."""
        if shape.id_count > shape.experts:
            ids = torch.arange(shape.id_count, dtype=torch.int32, device=self.device)
            options.setdefault("expert_map", torch.where(ids < shape.experts, ids, -1))
        return Experts(
            self.weight(shape.up, shape), self.weight(shape.down, shape), gated=shape.gated, **options
        )

    def block(self, block: BlockShape, routed: Shape) -> Block:
        """Draw what surrounds routed experts of that shape. The gates' logits have a spread of about 1."""

        def rows(count: int, dtype: str) -> torch.Tensor:
            return self.table((1, count, routed.hidden), DTYPES[dtype], routed.hidden**-0.5)[0]

        gate = None
        if block.gate_dtype:
            bias = self.normal(routed.id_count, dtype=DTYPES[block.gate_dtype]) if block.gate_bias else None
            gate = Gate(rows(routed.id_count, block.gate_dtype), bias, DTYPES[block.logits_dtype])
        shared = None
        if block.shared is not None:
            options = block.shared.activation.keywords()
            del options["gated"]  # the shape has it
            shared = self.experts(block.shared.shape, **options)
        shared_gate = rows(1, routed.dtype) if block.shared_gate else None
        return Block(gate, shared, shared_gate, block.routed_scale, block.shared_scale)

    def weight(self, gemm: Gemm, shape: Shape) -> torch.Tensor | Weight:
        """Draw the table of one of a layer's two GEMMs."""
        gemm.format.check_row(gemm.depth)
        encoding = FNUZ if shape.fp8_encoding == str(FNUZ) else FN
        return gemm.format.kind.sample(gemm.format, (shape.experts, gemm.outputs, gemm.depth), self, encoding)

    def bytes(self, *size: int) -> torch.Tensor:
        drawn = torch.randint(256, size, dtype=torch.uint8, device=self._source, generator=self._generator)
        return drawn.to(self.device)

    def table(self, size: Size, dtype: torch.dtype, spread: float) -> torch.Tensor:
        """Draw normal values one expert at a time, so that no fp32 copy of the table is held."""
        table = torch.empty(size, dtype=dtype, device=self.device)
        if self._generator is not None:
            for expert in table:
                expert.copy_(self.normal(*size[1:]).mul_(spread))
        return table


def with_static_scales(experts: Experts, scale: float = 1 / 16) -> Experts:
    """Return FP8 experts with a static input scale for both matrices."""

    def with_scale(weight: Weight) -> Weight:
        input_scale = torch.tensor(scale, device=weight.data.device)
        return dataclasses.replace(weight, input_scale=input_scale)  # type: ignore[type-var]

    up, down = map(with_scale, experts.matrices)
    return dataclasses.replace(experts, gate_up=up, down=down)
