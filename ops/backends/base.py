"""The contract of a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..block import BlockResult
from ..formats import Weight
from ..spec import Experts, Routing, SharedSlots, Work

DECODE_TOKENS = 64
JOINED_TOKENS = 16  # up to this many, a back end may route and schedule in one launch
ANY_COUNT = 1 << 31  # where the last range of token counts ends
PROJECTION_EDGES = (1, 16, 64, 512)  # one set of tiles serves a projection up to each, and the last beyond

# From x [tokens, H], routing weights and ids [tokens, k], to the weighted sum. There is at least one token.
Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Choice = tuple[torch.Tensor, torch.Tensor]  # routing weights and ids
Routed = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # a layer's result, and its choice
# From logits [tokens, E], a selection bias, and a mask of the rows that choose no expert.
Router = Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor | None], Choice]
# From x, the logits unless the block has a gate, a selection bias and a mask of padding rows.
RunBlock = Callable[
    [torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None], BlockResult
]
# From x [n, K] and rows of a table [n, k], to each slot's product [n * k, N]. A row of -1 leaves any values.
Project = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
AnyProfile = Any  # a back end's own frozen description of its hardware, with a `name` and an `fp8` encoding


@dataclass(frozen=True)
class Tile:
    """How one GEMM is launched. Tuning files store these fields by name."""

    form: str
    BLOCK_M: int  # slots
    BLOCK_N: int  # weight rows; half gate and half up in a gated first GEMM
    BLOCK_K: int
    num_warps: int = 4
    num_stages: int = 2
    # Ways that the depth is shared: by a program's waves in the first GEMM, and by programs in the second.
    split_k: int = 1
    non_temporal: bool = False  # whether the weights' loads ask not to be kept in cache
    # AMD's compiler options.
    kpack: int = 1
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 16  # the side of Instinct's matrix instruction; 0 is the compiler's choice
    pingpong: bool = False  # on gfx942, whether waves take turns to load and multiply, at a cost in registers

    def __str__(self) -> str:
        plain = Tile(self.form, self.BLOCK_M, self.BLOCK_N, self.BLOCK_K, self.num_warps, self.num_stages)
        options = [
            name if value is True else f"{name}={value}"
            for name, value in vars(self).items()
            if value != getattr(plain, name)
        ]
        sizes = f"{self.BLOCK_M}x{self.BLOCK_N}x{self.BLOCK_K} w{self.num_warps} s{self.num_stages}"
        return " ".join([sizes, *options])


@dataclass(frozen=True)
class Tiles:
    """The tiles of a layer's two GEMMs: gate and up, and then down."""

    up: Tile
    down: Tile
    fp8_activations: bool = False

    @property
    def form(self) -> str:
        return self.up.form if self.up.form == self.down.form else f"{self.up.form}+{self.down.form}"


@dataclass(frozen=True)
class KernelConfig:
    """One way to run a range of token counts."""

    backend: str
    form: str = ""
    tiles: Tiles | None = None
    source: str = ""  # of the tiles
    activation_quant: str = ""  # "static" or "dynamic" where activations are rounded to FP8
    fused: bool = False  # whether the rest of the block runs inside the same launches

    def __str__(self) -> str:
        name = f"{self.backend} {self.form}".strip()
        if self.fused:
            name += ", whole block"
        return f"{name}, FP8 activations" if self.tiles and self.activation_quant else name


def projection_edge(tokens: int) -> int:
    """Return the end of the range of a projection's token counts that holds this one."""
    return next((edge for edge in PROJECTION_EDGES if tokens <= edge), PROJECTION_EDGES[-1])


def new_arrivals(device: torch.device) -> torch.Tensor:
    """Return the counts by which a fused block's programs tell which is last. Each call leaves them zero."""
    return torch.zeros(1 + DECODE_TOKENS, dtype=torch.int32, device=device)


def filled(out: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
    """Return the result, in `out` if that is given."""
    return result if out is None else out.copy_(result)


class Backend:
    """One implementation of the experts. docs/developers/extending.md says how to add another."""

    name: str

    def describe(self, device: torch.device) -> AnyProfile:
        """Describe the hardware behind `device`, if this back end's choices depend on it."""
        return None

    def edges(self, work: Work, profile: AnyProfile) -> list[int]:
        """List where each range of token counts ends, in order. One kernel serves a whole range."""
        return [DECODE_TOKENS, ANY_COUNT]

    def candidates(self, work: Work, profile: AnyProfile, tokens: int) -> list[KernelConfig]:
        """List kernels for the range that ends at `tokens`, likeliest winner first. Raises Unsupported."""
        return [KernelConfig(self.name)]

    def prepare(self, experts: Experts, work: Work, profile: AnyProfile, kernel: KernelConfig) -> Run:
        """Do all that does not depend on the tokens. Raises Unsupported."""
        raise NotImplementedError

    def prepare_projection(
        self, table: Weight, bias: torch.Tensor | None, dtype: torch.dtype, profile: AnyProfile
    ) -> Project:
        """Bind one table as a GEMM of its own, for LoRA and for a GGUF file's dense matrices."""
        raise NotImplementedError

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        raise NotImplementedError

    def is_opaque(self, device: torch.device) -> bool:
        """Whether a compiler must not look inside, because the code reads the token count or the ids."""
        return False


class VendorBackend(Backend):
    """A back end that calls a vendor's closed op, which rounds FP8 activations out of our sight."""

    def cost(self, kernel: KernelConfig, work: Work) -> str:
        """Say what extra work this kernel does, where the op cannot express the layer."""
        raise NotImplementedError
