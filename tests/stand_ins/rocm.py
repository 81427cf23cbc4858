"""An AMD card and its libraries, so that vLLM picks its own `RocmPlatform`. It lasts for the process."""

import os
import sys

from vllm_moe_plugin import patches
from vllm_moe_plugin.tools import described_card

# GiB, and multiprocessors as HIP counts them.
CARDS = {
    "gfx90a": (64, 110),
    "gfx942": (192, 304),
    "gfx950": (288, 256),
    "gfx1100": (24, 48),
    "gfx1151": (96, 20),
    "gfx1201": (32, 32),
}


def shuffle_weight(table, layout=(16, 16), **fp4_options):
    """AITER's order, from the offset of each element, where the plugin reshapes."""
    import torch

    if table.dtype == torch.float4_e2m1fn_x2:  # the plugin reads none of those orders
        return table
    (_, rows, columns), run = table.shape, 16 // table.element_size()
    assert layout == (16, 16) and rows % 16 == 0 and columns % 32 == 0, f"AITER cannot shuffle {table.shape}"
    n, k = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    offsets = n // 16 * 16 * columns + k // run * 16 * run + n % 16 * run + k % run
    raw = table.view(torch.uint8 if run == 16 else torch.int16).flatten(1)
    shuffled = torch.empty_like(raw)
    shuffled[:, offsets.flatten()] = raw
    return shuffled.view(table.shape).view(table.dtype)


def _scaled_fp8_quant(x, scale=None, *_, use_per_token_if_dynamic=False, **__):
    import torch
    from vllm.platforms import current_platform

    encoding = current_platform.fp8_dtype()
    largest = 224 if encoding == torch.float8_e4m3fnuz else 448
    if scale is None:
        sizes = x.abs().float()
        scale = (sizes.amax(-1, True) if use_per_token_if_dynamic else sizes.amax()[None]) / largest
    return (x.float() / scale).clamp(-largest, largest).to(encoding), scale


def per_token_group_fp8_quant(x, codes, scales, group, least, lowest, highest, *layout):
    groups = x.float().unflatten(1, (-1, group))
    scales.copy_(groups.abs().amax(2).clamp(min=least) / highest)
    codes.copy_((groups / scales[:, :, None]).clamp(lowest, highest).flatten(1))


def _gptq_shuffle(words, *options):
    """ExLlama's order, in place, of int32 [K / 8, N]: a word's even columns, then its odd ones."""
    columns = [(words >> 4 * column) & 15 for column in (0, 2, 4, 6, 1, 3, 5, 7)]
    words.copy_(sum(nibble << 4 * place for place, nibble in enumerate(columns)))


def install(target):
    """The product's description of the card, and what real weights need beside it."""
    gib, units = CARDS[target]
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    described_card.install(target, gib << 30, units)
    sys.modules["aiter.ops.shuffle"].shuffle_weight = shuffle_weight

    import triton.language as tl
    from vllm import _custom_ops

    _custom_ops.scaled_fp8_quant = _scaled_fp8_quant
    _custom_ops.gptq_shuffle = _gptq_shuffle
    tl.float8e4b8.to_ir = lambda builder: builder.get_fp8e4b8_ty()  # Triton 3.7's interpreter forgets it
    assert patches.apply_for_loading() is None
