"""The contract of a weight format. docs/developers/extending.md walks through it."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch

from ..checks import check_choice
from .device import Matrix, Target

ExpertIndex = int | slice | torch.Tensor  # selects along a table's first dimension
Size = tuple[int, int, int]  # experts, rows and columns

ROW_TILE = 16  # every format can cut its rows at a multiple of this
# Defining a subclass of `Weight` adds it to the first of these, and its formats to the second.
KINDS: dict[str, type["Weight"]] = {}
FORMATS: dict[str, "Format"] = {}


@dataclass(frozen=True)
class Format:
    """A format describes how a table is stored, without its tensors.

    Tiles are chosen and tuned by its name.
    """

    name: str
    kind: type["Weight"]
    family: str  # which of other libraries' kernels could read it
    value_bytes: float  # for one value, with its share of the scales
    block_values: int = 1  # a row holds whole blocks, and a kernel's step divides it
    block_bytes: int = 0  # no load is wider than this is aligned; 0 where only the row's length matters
    scale_block: int = 0  # a kernel scales the sum of this many columns, so no step is deeper
    piece: int = 16  # values that a lane unpacks at once
    bits: int = 0  # of a code, where a row holds nothing but codes
    slow: bool = False  # a last resort for odd shapes, which `bench --format all` leaves out
    shuffled: bool = False  # it holds the values of the format `plain_name`, in AITER's order
    register_heavy: bool = False  # unpacking it holds more registers than other packed formats do
    codebook: bool = False  # its codes name entries of a table, which the `gguf` library supplies
    depth_major: bool = False  # neighbouring rows lie side by side in memory, and a row's words far apart
    # If its loader can give codes in fp16 pairs, for packed dot instructions: the columns between a pair.
    pair_gap: int = 0

    @property
    def plain_name(self) -> str:
        """Return the name of the same format without AITER's shuffle."""
        return self.name.removeprefix("aiter_")

    @property
    def is_dense(self) -> bool:
        """Tell whether `data` holds the values themselves, as a matmul takes them."""
        return self.family == "dense" and not self.shuffled

    @property
    def is_fp8(self) -> bool:
        return self.family == "fp8"

    @property
    def is_packed(self) -> bool:
        """Tell whether values are stored in blocks, which a kernel must unpack."""
        return self.block_values > 1

    def check_row(self, values: int) -> None:
        """Raise ValueError unless a row of that many values is a whole number of blocks."""
        if values % self.block_values:
            raise ValueError(
                f"rows of {values} values do not fit {self.name}'s blocks of {self.block_values}; "
                "use another format"
            )


class Fp8Scales(NamedTuple):
    """These are an FP8 table's scales, for a device that multiplies in FP8."""

    given: torch.Tensor  # in the shape that the user gave
    grid: torch.Tensor  # a view, [E, row blocks, column blocks]
    block: tuple[int, int] | None


class IntParts(NamedTuple):
    """These are an integer table's scales and zero points, for a device that decodes it itself."""

    scale: torch.Tensor
    zero: torch.Tensor | int  # in the shape of `scale`, or one for all


class Draw(Protocol):
    """This is a source of seeded random tensors. On the meta device they take no memory."""

    device: torch.device

    def normal(self, *size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor: ...
    def bytes(self, *size: int) -> torch.Tensor: ...
    def table(self, size: Size, dtype: torch.dtype, spread: float) -> torch.Tensor: ...


class Weight:
    """A weight is a table of expert matrices, which is `[E, N, K]` once decoded.

    Subclass it as a frozen dataclass. Each field is a tensor, None, or a constant that `repr` and
    `ast.literal_eval` carry across a custom op.
    """

    data: torch.Tensor
    SHARED: ClassVar[tuple[str, ...]] = ()  # tensors with no expert dimension

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls
        FORMATS.update({format.name: format for format in cls.formats()})

    @classmethod
    def formats(cls) -> Iterable[Format]:
        """List the formats that this class stores."""
        raise NotImplementedError

    @classmethod
    def compound(cls, name: str) -> Format | None:
        """Return the format of that name if it combines others, which are too many to list."""
        return None

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> "Weight | torch.Tensor":
        """Draw a random table, with values of about 1 / sqrt(K) so that activations stay near 1.

        `fp8` is the card's FP8 encoding.
        """
        raise NotImplementedError

    @property
    def format(self) -> Format:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """Return `[E, N, K]`, the shape of the decoded table."""
        return tuple(self.data.shape)

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> torch.Tensor:
        """Return the values of some experts, in plain torch. The reference uses this."""
        raise NotImplementedError

    def decode_rows(self, expert: int, rows: range) -> torch.Tensor:
        """Decode some rows of one expert to fp32, without the cost of the whole matrix."""
        start = rows.start // ROW_TILE * ROW_TILE
        tiles = []
        for first in range(start, rows.stop, ROW_TILE):
            tile_rows = range(first, min(first + ROW_TILE, self.shape[1]))
            tiles.append(self.cut(expert, tile_rows).decode(0, torch.float32))
        return torch.cat(tiles)[rows.start - start : rows.stop - start]

    def cut(self, expert: int, rows: range) -> "Weight":
        """Return a table of one expert that holds only `rows`, which lie within one ROW_TILE."""

        def cut_tensor(tensor: torch.Tensor) -> torch.Tensor:
            of_expert = tensor[expert : expert + 1]
            if tensor.dim() == 1:
                return of_expert
            return cut_rows(of_expert, 1, self.shape[1], rows)

        return self.with_tables(cut_tensor)

    def trimmed(self, rows: int, columns: int) -> "Weight | None":
        """Return a view of each matrix's first rows and columns, or None if this format has no such view."""
        return None

    def matrix(self, target: Target) -> Matrix:
        """Describe the table to the Triton kernels. It holds only views, so it follows a reload."""
        raise NotImplementedError

    @property
    def fp8_scales(self) -> Fp8Scales | None:
        """Return the scales if the table is FP8, and None otherwise."""
        return None

    def int_parts(self) -> IntParts:
        """Return the scales and zero points. Only integer formats have them."""
        raise NotImplementedError

    @property
    def static_scale(self) -> torch.Tensor | None:
        """Return the fixed scale with which this matrix's input is rounded to FP8, if any.

        It is one value, or on Gaudi one for each expert.
        """
        return None

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the fields that are tensors, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    @property
    def constants(self) -> dict[str, object]:
        """Return the other fields, by name."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, torch.Tensor)}

    def with_tables(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Weight":
        """Return a copy with `change` applied to every tensor that has an expert dimension."""
        tables = {name: change(each) for name, each in self.tensors.items() if name not in self.SHARED}
        return dataclasses.replace(self, **tables)  # type: ignore[type-var]


def values_per_element(values: int, elements: int) -> int:
    """Return how many of `values` share each of `elements`, such as rows that share a scale.

    Blocks and words hold a power of two, and the last may be short.
    """
    at_least = -(-values // elements)
    return 1 << (at_least - 1).bit_length()


def cut_rows(tensor: torch.Tensor, axis: int, total: int, rows: range) -> torch.Tensor:
    """Return the part of a matrix's weights, scales or zero points that `rows` need.

    The matrix has `total` rows, which lie along `axis` of `tensor`.
    """
    rows_per_element = values_per_element(total, tensor.shape[axis])
    start = rows.start // rows_per_element
    stop = -(-rows.stop // rows_per_element)
    return tensor.narrow(axis, start, stop - start)


def format_named(name: str) -> Format:
    """Look a format up by its name. Raises ValueError for an unknown one."""
    if name not in FORMATS:
        for kind in KINDS.values():
            compound = kind.compound(name)
            if compound is not None:
                return compound
    check_choice("format", name, FORMATS)
    return FORMATS[name]


def usual_formats(slow: bool = False) -> list[str]:
    """List the formats whose libraries are installed. The last resorts are among them only with `slow`."""
    has_codebooks = importlib.util.find_spec("gguf") is not None
    usable = [each for each in FORMATS.values() if has_codebooks or not each.codebook]
    return [each.name for each in usable if slow or not each.slow]


def check_table(name: str, data: torch.Tensor) -> None:
    """Raise ValueError unless `data` has three dimensions and holds values."""
    if data.numel() == 0:
        raise ValueError(
            f"{name} is an empty placeholder of shape {list(data.shape)}: a quantiser or a sharded loader "
            "has moved its values elsewhere; pass the tensor that holds them"
        )
    if data.dim() != 3:
        raise ValueError(f"{name} has shape {list(data.shape)}; expected [experts, rows, columns]")
