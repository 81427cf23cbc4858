"""The tiles of vLLM's tuned files, as ours."""

from typing import Any

from ....ops.backends.base import Tile, Tiles
from ....ops.spec import Shape

SIZES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
OPTIONS = ("num_warps", "num_stages", "kpack", "waves_per_eu", "matrix_instr_nonkdim")


def tile_from(config: dict[str, Any]) -> Tile | None:
    """Turn one of vLLM's entries into a tile.

    Some entries for integer weights leave the sizes to vLLM's launcher.
    """
    if not all(size in config for size in SIZES):
        return None
    options = {"matrix_instr_nonkdim": 0} | {key: config[key] for key in OPTIONS if key in config}
    rows, columns, depth = (config[size] for size in SIZES)
    # vLLM's masks rule ping-pong out, so its tiles were tuned without. But the largest then spill.
    options["pingpong"] = rows * columns >= 256 * 256
    return Tile("grouped", rows, columns, depth, **options)  # type: ignore[arg-type]


def file_keys(shape: Shape) -> tuple[str | None, list[int]]:
    """Return the dtype and the block by which vLLM names a layer's file."""
    format = shape.up.format
    if format.is_fp8:
        return "fp8_w8a8", [format.scale_block] * 2 if format.scale_block else []
    if format.family == "int":
        return f"int{format.bits}_w{format.bits}a16", []
    return "float32" if shape.dtype == "fp32" else None, []


def tuned_tiles(shape: Shape, tokens: int) -> Tiles | None:
    """Return the tiles that vLLM has tuned for this layer on this card, if it has.

    vLLM multiplies FP8 weights by FP8 activations at every batch size.
    """
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

    if shape.up.format.family not in ("dense", "fp8", "int"):
        return None
    dtype, block = file_keys(shape)
    if not (configs := get_moe_configs(shape.experts, shape.width, dtype, *block)):
        return None
    tile = tile_from(configs[min(configs, key=lambda size: abs(size - tokens))])
    return Tiles(tile, tile, fp8_activations=shape.up.format.is_fp8) if tile else None
