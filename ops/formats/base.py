"""The contract of a weight format. docs/extending.md walks through it."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from ..checks import check_choice
from .device import Matrix, Target

ExpertIndex = int | slice | torch.Tensor
Size = tuple[int, int, int]

ROW_TILE = 16  # every format can cut its rows at a multiple of this
KINDS: dict[str, type["Weight"]] = {}
FORMATS: dict[str, "Format"] = {}


@dataclass(frozen=True)
class Format:
    """What can be said of a table without its tensors. Tiles are chosen and tuned by its name."""

    name: str
    kind: type["Weight"]
    family: str  # which of other libraries' kernels could read it
    value_bytes: float
    block_values: int = 1  # a row holds whole blocks, and a kernel's step divides it
    block_bytes: int = 0  # no load is wider than this is aligned; 0 where only the row's length matters
    scale_block: int = 0  # a kernel scales the sum of this many columns, so no step is deeper
    piece: int = 16  # values that a lane unpacks at once
    bits: int = 0  # of a code, where a row holds nothing but codes
    slow: bool = False  # a last resort for odd shapes, which `bench --format all` leaves out
    shuffled: bool = False  # its plain twin's values, in AITER's order
    register_heavy: bool = False  # unpacking it holds more registers than other packed formats do
    codebook: bool = False  # its codes name entries of a table, which the `gguf` library supplies
    depth_major: bool = False  # neighbouring rows lie side by side in memory, and a row's words far apart
    # If its loader can give codes in fp16 pairs, for packed dot instructions: the columns between a pair.
    pair_gap: int = 0

    @property
    def plain_name(self) -> str:
        return self.name.removeprefix("aiter_")

    @property
    def is_dense(self) -> bool:
        """Whether `data` holds the values themselves, as a matmul takes them."""
        return self.family == "dense" and not self.shuffled

    @property
    def is_fp8(self) -> bool:
        return self.family == "fp8"

    @property
    def is_packed(self) -> bool:
        return self.block_values > 1

    def check_row(self, values: int) -> None:
        if values % self.block_values:
            raise ValueError(
                f"rows of {values} values do not fit {self.name}'s blocks of {self.block_values}; "
                "use another format"
            )


class Fp8Scales(NamedTuple):
    """For a device that multiplies in FP8."""

    given: torch.Tensor
    grid: torch.Tensor  # a view, [E, row blocks, column blocks]
    block: tuple[int, int] | None


class IntParts(NamedTuple):
    """For a device that decodes integer groups by itself."""

    scale: torch.Tensor
    zero: torch.Tensor | int  # in the shape of `scale`, or one for all


class Draw(Protocol):
    """Seeded random tensors. On the meta device they take no memory and hold no values."""

    device: torch.device

    def normal(self, *size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor: ...
    def bytes(self, *size: int) -> torch.Tensor: ...
    def table(self, size: Size, dtype: torch.dtype, spread: float) -> torch.Tensor: ...


class Weight:
    """A table of expert matrices, `[E, N, K]` once decoded. Subclass it as a frozen dataclass.

    Each field is a tensor, None, or a constant that `repr` and `ast.literal_eval` carry across a custom op.
    """

    data: torch.Tensor
    SHARED: ClassVar[tuple[str, ...]] = ()  # tensors with no expert dimension

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls
        FORMATS.update({format.name: format for format in cls.formats()})

    @classmethod
    def formats(cls) -> Iterable[Format]:
        raise NotImplementedError

    @classmethod
    def compound(cls, name: str) -> Format | None:
        """A format that is made of others, of which there are too many to list."""
        return None

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> "Weight | torch.Tensor":
        """Random values of about 1 / sqrt(K), so that activations stay near 1. `fp8` is the card's."""
        raise NotImplementedError

    @property
    def format(self) -> Format:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError

    def decode_rows(self, expert: int, rows: range) -> torch.Tensor:
        """fp32, without the cost of the whole matrix."""
        start = rows.start // ROW_TILE * ROW_TILE
        tiles = [
            range(first, min(first + ROW_TILE, self.shape[1])) for first in range(start, rows.stop, ROW_TILE)
        ]
        values = torch.cat([self.cut(expert, tile).decode(0, torch.float32) for tile in tiles])
        return values[rows.start - start : rows.stop - start]

    def cut(self, expert: int, rows: range) -> "Weight":
        """One tile of one expert's rows, as a table."""
        one, total = slice(expert, expert + 1), self.shape[1]
        return self.with_tables(
            lambda each: each[one] if each.dim() == 1 else cut_rows(each[one], 1, total, rows)
        )

    def trimmed(self, rows: int, columns: int) -> "Weight | None":
        """Return a view of each matrix's first rows and columns, or None if this format has no such view."""
        return None

    def matrix(self, target: Target) -> Matrix:
        """The table as the Triton kernels see it. It holds only views, so it follows a reload."""
        raise NotImplementedError

    @property
    def fp8_scales(self) -> Fp8Scales | None:
        return None

    def int_parts(self) -> IntParts:
        raise NotImplementedError

    @property
    def static_scale(self) -> torch.Tensor | None:
        """For this matrix's input, where that is rounded to FP8. One, or on Gaudi one for each expert."""
        return None

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    @property
    def constants(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, torch.Tensor)}

    def with_tables(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Weight":
        """The same format, with every tensor that has an expert dimension changed."""
        tables = {name: change(each) for name, each in self.tensors.items() if name not in self.SHARED}
        return dataclasses.replace(self, **tables)  # type: ignore[type-var]


def values_per_element(values: int, elements: int) -> int:
    """Blocks and words hold a power of two, and the last may be short."""
    return 1 << (-(-values // elements) - 1).bit_length()


def cut_rows(tensor: torch.Tensor, axis: int, total: int, rows: range) -> torch.Tensor:
    """What `rows`, of a matrix's `total`, need of its weights, scales or zero points."""
    each = values_per_element(total, tensor.shape[axis])
    return tensor.narrow(axis, rows.start // each, -(-rows.stop // each) - rows.start // each)


def format_named(name: str) -> Format:
    if name not in FORMATS:
        for kind in KINDS.values():
            if found := kind.compound(name):
                return found
    check_choice("format", name, FORMATS)
    return FORMATS[name]


def usual_formats(slow: bool = False) -> list[str]:
    """List the formats whose libraries are installed. The last resorts are among them only with `slow`."""
    codebooks = importlib.util.find_spec("gguf") is not None
    usable = [each for each in FORMATS.values() if codebooks or not each.codebook]
    return [each.name for each in usable if slow or not each.slow]


def check_table(name: str, data: torch.Tensor) -> None:
    if data.numel() == 0:
        raise ValueError(
            f"{name} is an empty placeholder of shape {list(data.shape)}: a quantiser or a sharded loader "
            "has moved its values elsewhere; pass the tensor that holds them"
        )
    if data.dim() != 3:
        raise ValueError(f"{name} has shape {list(data.shape)}; expected [experts, rows, columns]")
