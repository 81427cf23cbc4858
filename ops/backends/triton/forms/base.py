"""The contract of a form. docs/developers/extending.md walks through it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...base import Tile
from ..problem import Problem

if TYPE_CHECKING:  # planning needs no Triton
    from ..kernels.operands import Rows
    from ..launch import Call, Launch

FORMS: dict[str, "Form"] = {}


class Form:
    """One way to lay a GEMM over the card.

    All forms keep the rows between the GEMMs by slot, so each GEMM may take another form.
    """

    name: str
    scheduled = False  # whether it reads `Call.order` and `Call.row_tiles`
    uses_matrix_instructions = False  # if so, a tile is padded to their least size

    def __init_subclass__(cls) -> None:
        FORMS[cls.name] = cls()

    def tiles(self, problem: Problem) -> list[Tile]:
        """List sound tiles, the likeliest to be fastest first, or none if the form does not apply."""
        raise NotImplementedError

    def rank(self, problem: Problem) -> int:
        """Return the form's priority for this problem.

        The lowest is the default. It sends three tiles to the race, and each other form sends one.
        """
        return 3

    def fitted(self, tile: Tile, problem: Problem) -> Tile:
        """Return the nearest tile that the layer and the card allow."""
        return tile

    def why_unsound(self, tile: Tile, problem: Problem) -> str | None:
        raise NotImplementedError

    def uses_packed_dots(self, tile: Tile, problem: Problem) -> bool:
        """Whether its kernel takes 4-bit codes in fp16 pairs, from the formats that offer them."""
        return False

    def shared_tile(self, tile: Tile, routed: Problem, shared: Problem) -> Tile | None:
        """Return the tile for `Call.shared` beside this one, or None if the form runs no shared expert."""
        return None

    def shared_bytes(self, tile: Tile, problem: Problem) -> int:
        """Bound a program's shared memory. `vllm-moe audit` holds this to the compiler's figure."""
        return problem.profile.shared_bytes

    def launches(self, call: "Call", source: "Rows", target: "Rows") -> Iterator["Launch"]:
        """Yield one GEMM's launches.

        The first GEMM takes a row for each token to one for each slot, and the second takes them back.
        """
        raise NotImplementedError

    def row_bytes(self, tile: Tile, problem: Problem) -> int:
        """Return the bytes for each slot in the largest scratch tensor that it makes."""
        return 0

    def depth_and_steps(self, tile: Tile, problem: Problem) -> tuple[int, int]:
        """Return how far one program reads along each of its weight rows, and in how many steps."""
        return problem.gemm.depth, -(-problem.gemm.depth // tile.BLOCK_K)

    def violations(self, statistics: Any, problem: Problem) -> list[str]:
        """List what `audit` must find in this form's machine code for an AMD card, and does not."""
        return []
