"""Random layers in any format, from a private generator, and the shapes of well-known models."""

import dataclasses
from typing import Any

import torch

from .._checks import check_choice
from .._experts.spec import Experts
from .._formats.base import Weight
from .._formats.dense import DENSE_DTYPES
from .._formats.fp8 import BLOCK_SIZES, FN, FNUZ, Fp8Weight
from .._formats.gguf import GGML_TYPES, PLAIN_TYPES, GgufWeight
from .._routing.spec import Routing
from .._tiles.shape import Gemm, Shape

FORMATS = (*DENSE_DTYPES, "fp8", *(f"fp8_block{size}" for size in BLOCK_SIZES), *GGML_TYPES)
MODELS = {
    "mixtral-8x7b": (Shape(8, 4096, 14336, 2), Routing(2)),
    "olmoe": (Shape(64, 2048, 1024, 8), Routing(8, renormalize=False)),
    "qwen3-30b-a3b": (Shape(128, 2048, 768, 8), Routing(8)),
    "deepseek-v3-tp8": (Shape(256, 7168, 256, 8), Routing(8, "sigmoid", True, 8, 4, 2.5)),
}
# Where each quantised ggml type keeps its fp16 scales; any other byte may be random.
GGML_SCALE_OFFSETS = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}


def in_format(shape: Shape, name: str, fp8: torch.dtype | None = None) -> Shape:
    """The shape with both matrices in a format; FP8 takes the card's encoding, if it has one."""
    check_choice("format", name, FORMATS)
    return dataclasses.replace(
        shape,
        dtype=name if name in DENSE_DTYPES else shape.dtype,
        up_format=name,
        down_format=name,
        fp8_encoding=str(fp8 or FN) if name.startswith("fp8") else "",
    )


class Sampler:
    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self._source = self.device if self.device.type in ("cuda", "meta") else torch.device("cpu")
        self._generator = (
            None if self.device.type == "meta" else torch.Generator(self._source).manual_seed(seed)
        )

    def normal(self, *size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(size, dtype=dtype, device=self._source, generator=self._generator).to(self.device)

    def logits(self, tokens: int, experts: int, skewed: bool = False) -> torch.Tensor:
        """Skewed logits favour experts by Zipf's law, as trained routers roughly do."""
        popularity = -torch.arange(1, experts + 1, device=self.device).log() if skewed else 0.0
        return self.normal(tokens, experts) + popularity

    def experts(self, shape: Shape, **options: Any) -> Experts:
        if shape.ranks > 1:
            ids = torch.arange(shape.experts * shape.ranks, dtype=torch.int32, device=self.device)
            options.setdefault("expert_map", torch.where(ids < shape.experts, ids, -1))
        return Experts(
            self.weight(shape.up, shape), self.weight(shape.down, shape), gated=shape.gated, **options
        )

    def weight(self, gemm: Gemm, shape: Shape) -> torch.Tensor | Weight:
        """Values of about 1 / sqrt(depth), so that activations stay near 1."""
        size, spread = (shape.experts, gemm.outputs, gemm.depth), gemm.depth**-0.5
        if gemm.format in DENSE_DTYPES:
            return self._table(size, DENSE_DTYPES[gemm.format], spread)
        if gemm.format in PLAIN_TYPES:
            return GgufWeight(
                self._table(size, PLAIN_TYPES[gemm.format], spread).view(torch.uint8), gemm.format
            )
        if gemm.packed:
            return self._ggml(gemm, size, spread)
        block = gemm.scale_block
        grid = (size[0], -(-size[1] // block), -(-size[2] // block)) if block else size[:2]
        scale = self.normal(*grid).mul(0.3).exp() * spread / 16
        data = self._table(size, FNUZ if shape.fp8_encoding == str(FNUZ) else FN, 16)
        return Fp8Weight(data, scale, (block, block) if block else None)

    def _table(self, size: tuple[int, int, int], dtype: torch.dtype, spread: float) -> torch.Tensor:
        table = torch.empty(size, dtype=dtype, device=self.device)
        if self._generator is not None:
            for expert in table:
                expert.copy_(self.normal(*size[1:]).mul_(spread))
        return table

    def _ggml(self, gemm: Gemm, size: tuple[int, int, int], spread: float) -> GgufWeight:
        values, block_bytes, decode = GGML_TYPES[gemm.format]
        if gemm.depth % values:
            raise ValueError(
                f"rows of {gemm.depth} values do not fit {gemm.format}'s blocks of {values}; "
                "use another format"
            )
        count = size[0] * size[1] * size[2] // values
        blocks = torch.randint(
            256, (count, block_bytes), dtype=torch.uint8, device=self._source, generator=self._generator
        ).to(self.device)
        if self._generator is not None:
            scales = [blocks.view(torch.float16)[:, at // 2] for at in GGML_SCALE_OFFSETS[gemm.format]]
            for scale in scales:
                scale.copy_(self.normal(count).sign() * self.normal(count).mul(0.3).exp())
            factor = spread / decode(blocks[:256]).std()
            for scale in scales:
                scale.copy_(scale.float() * factor)
        return GgufWeight(blocks.view(*size[:2], -1), gemm.format)
