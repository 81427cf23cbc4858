"""The IQ types' codebooks, from the `gguf` library, as bytes that a kernel can convert."""

import torch

# For each type: whose grid it uses, the grid's bytes, and what is added to make every entry unsigned.
GRIDS = {
    "IQ1_S": ("IQ1_S", 16384, 1),
    "IQ1_M": ("IQ1_S", 16384, 1),
    "IQ2_XXS": ("IQ2_XXS", 2048, 128),
    "IQ2_XS": ("IQ2_XS", 4096, 128),
    "IQ2_S": ("IQ2_S", 8192, 128),
    "IQ3_XXS": ("IQ3_XXS", 1024, 128),
    "IQ3_S": ("IQ3_S", 2048, 128),
}
_held: dict[tuple[str, torch.device], torch.Tensor] = {}


@torch.compiler.assume_constant_result
def codebook(ggml_type: str, device: torch.device) -> torch.Tensor:
    """Flat uint8, one copy for each device."""
    grid, size, offset = GRIDS[ggml_type]
    if device.type == "meta":
        return torch.empty(size, dtype=torch.uint8, device=device)
    if (grid, device) not in _held:
        from gguf import quants

        (kind := getattr(quants, grid)).init_grid()
        _held[grid, device] = torch.tensor(kind.grid.ravel() + offset, dtype=torch.uint8, device=device)
    return _held[grid, device]
