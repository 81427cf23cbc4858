"""The IQ types' codebooks, from the `gguf` library, as bytes that a kernel can convert."""

from typing import NamedTuple

import torch


class Grid(NamedTuple):
    """The shape of a codebook."""

    owner: str  # the type under which the library keeps it
    entries: int
    width: int  # values in an entry
    offset: int  # added to each value, to make it unsigned


GRIDS = {
    "IQ1_S": Grid("IQ1_S", 2048, 8, offset=1),
    "IQ1_M": Grid("IQ1_S", 2048, 8, offset=1),
    "IQ2_XXS": Grid("IQ2_XXS", 256, 8, offset=128),
    "IQ2_XS": Grid("IQ2_XS", 512, 8, offset=128),
    "IQ2_S": Grid("IQ2_S", 1024, 8, offset=128),
    "IQ3_XXS": Grid("IQ3_XXS", 256, 4, offset=128),
    "IQ3_S": Grid("IQ3_S", 512, 4, offset=128),
}
_held: dict[tuple[str, torch.device], torch.Tensor] = {}


@torch.compiler.assume_constant_result
def codebook(ggml_type: str, device: torch.device) -> torch.Tensor:
    """Give a type's entries as flat uint8. There is one copy for each device."""
    grid = GRIDS[ggml_type]
    if device.type == "meta":
        return torch.empty(grid.entries * grid.width, dtype=torch.uint8, device=device)
    if (grid.owner, device) not in _held:
        from gguf import quants

        kind = getattr(quants, grid.owner)
        kind.init_grid()
        values = kind.grid.ravel() + grid.offset
        _held[grid.owner, device] = torch.tensor(values, dtype=torch.uint8, device=device)
    return _held[grid.owner, device]
