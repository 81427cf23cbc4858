"""Compile launches for a card that is not there, and read the assembly. TRITON_INTERPRET must be unset."""

import inspect
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ..backends.base import Kernel, Tiles
from ..backends.triton.cards import Profile
from ..backends.triton.launch import Launch
from ..backends.triton.launches import BoundExperts
from ..backends.triton.tiles import is_decode, multiplies_in_fp8
from ..checks import DTYPES
from ..formats import KINDS, Weight
from ..spec import Shape
from .samples import Sampler

LOAD = re.compile(r"\t(?:global|buffer)_load_(?:lds_|d16_hi_|d16_)?([a-z0-9]+)")
LOAD_BITS = {
    **{f"b{bits}": bits for bits in (16, 32, 64, 96, 128)},
    **{f"dwordx{words}": 32 * words for words in (2, 3, 4)},
    **dict.fromkeys(("ushort", "sshort", "short", "u16", "i16"), 16),
    "dword": 32,
}


@dataclass(frozen=True)
class Statistics:
    """Properties of the machine code, not speeds. None where NVIDIA's PTX does not tell."""

    shared_bytes: int
    registers: int | None = None
    spills: int | None = None
    occupancy: int | None = None
    instructions: int | None = None
    matrix_instruction: str = ""
    weight_load_bits: int | None = None


class _Driver:
    """Enough of a driver for the JIT to specialise arguments as it would on the card."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def get_current_target(self) -> GPUTarget:
        if self.profile.arch.startswith("sm_"):
            return GPUTarget("cuda", int(self.profile.arch[3:]), 32)
        return GPUTarget("hip", self.profile.arch, self.profile.wave)

    def get_current_device(self) -> str:
        return self.profile.arch  # keys the JIT's cache

    def get_current_stream(self, device: object = None) -> int:
        return 0


def compile_for(profile: Profile) -> None:
    """Aim this process's Triton at the card, for good."""
    triton.runtime.driver.set_active(_Driver(profile))


def meta_launches(shape: Shape, tokens: int, tiles: Tiles, profile: Profile, **options: Any) -> list[Launch]:
    """The launches of one call, on full-size tensors that take no memory."""
    sampler = Sampler("meta")
    x = sampler.normal(tokens, shape.hidden, dtype=DTYPES[shape.dtype])
    weights = sampler.normal(tokens, shape.top_k)
    bound = BoundExperts(
        sampler.experts(shape, **options), shape, profile, kernel_with(tiles, shape, tokens, profile)
    )
    return list(bound.launches(x, weights, weights.int(), torch.empty_like(x)))


def kernel_with(tiles: Tiles, shape: Shape, tokens: int, profile: Profile) -> Kernel:
    rounding = "dynamic" if multiplies_in_fp8(shape, tokens, profile) else ""
    return Kernel("triton", "decode" if is_decode(tokens) else "prefill", tiles, rounding=rounding)


def statistics(kernel: Any) -> Statistics:
    if "amdgcn" not in kernel.asm:
        matrix = re.search(r"\b(wgmma\.mma_async|mma\.sync)", kernel.asm["ptx"])
        return Statistics(kernel.metadata.shared, matrix_instruction=matrix[0] if matrix else "")
    assembly = kernel.asm["amdgcn"]

    def number(label: str) -> int:
        return int(re.findall(rf"{label}:\s+(\d+)", assembly)[0])

    matrix_instructions = Counter(re.findall(r"\bv_(?:mfma|wmma)\w+", assembly))
    return Statistics(
        shared_bytes=kernel.metadata.shared,
        registers=number(r"\.vgpr_count"),
        spills=max(number(r"\.vgpr_spill_count"), -(-number("; ScratchSize") // 4)),
        occupancy=number("; Occupancy"),
        instructions=len(re.findall(r"^\t[a-z]+_\w+", assembly, re.M)),
        matrix_instruction=max(matrix_instructions, key=matrix_instructions.__getitem__, default=""),
        weight_load_bits=_weight_load_bits(assembly),
    )


def _weight_load_bits(assembly: str) -> int:
    """The width of the loads that bring in most of the weights' bytes. Line tables tell whose a load is."""
    files = dict(re.findall(r'\.file\s+(\d+) .*?([^"/]+)"$', assembly, re.M))
    homes = [Path(inspect.getfile(kind)) for kind in KINDS.values()]
    ours = {path.name for path in (*homes, *Path(inspect.getfile(Weight)).parent.rglob("*.py"))}
    carried: Counter[int] = Counter()
    in_loader = False
    for line in assembly.splitlines():
        if place := re.match(r"\s*\.loc\s+(\d+) ", line):
            in_loader = files.get(place[1]) in ours
        elif in_loader and (load := LOAD.match(line)):
            bits = LOAD_BITS.get(load[1], 8)
            carried[bits] += bits
    return max(carried, key=carried.__getitem__, default=0)
