"""What the kernels need to know of a card, keyed by architecture and properties and never by name."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch

from ...formats.fp8 import FN, FNUZ

KIB = 1024


@dataclass(frozen=True)
class Profile:
    arch: str
    family: str  # cdna, rdna, nvidia, unknown or interpreter
    wave: int
    shared_bytes: int  # for one workgroup
    compute_units: int
    matrix: tuple[int, int, int]  # the 16-bit matrix instruction that tiles aim at
    fp8: torch.dtype | None = None  # the encoding that its matrix instructions take
    chiplets: int = 1  # dies that each have their own L2
    memory_gib: int = 0  # tells cards of one architecture apart; 0 where it is shared with the CPU

    @property
    def interpreted(self) -> bool:
        return self.family == "interpreter"

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def name(self) -> str:
        return "cpu" if self.interpreted else self.arch

    @property
    def fp8_max(self) -> float:
        return torch.finfo(self.fp8 or FN).max

    @property
    def key(self) -> str:
        return f"{self.arch}-{self.compute_units}cu-{self.memory_gib}g"


PROFILES = {
    profile.arch: profile
    for profile in (
        Profile("gfx90a", "cdna", 64, 64 * KIB, 110, (16, 16, 16), memory_gib=64),
        Profile("gfx942", "cdna", 64, 64 * KIB, 304, (16, 16, 16), FNUZ, chiplets=8, memory_gib=192),
        Profile("gfx950", "cdna", 64, 160 * KIB, 256, (16, 16, 32), FN, chiplets=8, memory_gib=288),
        Profile("gfx1100", "rdna", 32, 64 * KIB, 96, (16, 16, 16), memory_gib=24),
        Profile("gfx1151", "rdna", 32, 64 * KIB, 40, (16, 16, 16)),
        Profile("gfx1201", "rdna", 32, 64 * KIB, 64, (16, 16, 16), FN, memory_gib=32),
        Profile("sm_75", "nvidia", 32, 64 * KIB, 40, (16, 8, 8), memory_gib=16),
        Profile("sm_90", "nvidia", 32, 227 * KIB, 132, (64, 16, 16), FN, memory_gib=80),
    )
}
AMD_TARGETS = tuple(arch for arch in PROFILES if arch.startswith("gfx"))
# Smaller cards and APUs with the same instructions, by how their names start.
RELATIVES = {"gfx110": "gfx1100", "gfx115": "gfx1151", "gfx120": "gfx1201"}
INTERPRETER = Profile("interpreter", "interpreter", 32, 1 << 40, 1, (16, 16, 16))


def profile_from(properties: Any) -> Profile:
    """A profile for the card that `torch.cuda.get_device_properties` describes."""
    arch = getattr(properties, "gcnArchName", "").partition(":")[0]
    if not arch.startswith("gfx"):
        arch = f"sm_{properties.major}{properties.minor}"
    known = PROFILES.get(RELATIVES.get(arch[:6], arch)) or Profile(
        arch, "unknown", properties.warp_size, 48 * KIB, 0, (16, 16, 16)
    )
    # HIP counts an RDNA card's compute units in pairs.
    paired = arch.startswith(("gfx10", "gfx11", "gfx120"))
    units = properties.multi_processor_count * (2 if paired else 1)
    # A partitioned Instinct card shows only some of its chiplets.
    chiplets = max(1, round(known.chiplets * units / known.compute_units)) if known.chiplets > 1 else 1
    memory = 0 if properties.is_integrated else -(-properties.total_memory // (4 << 30)) * 4
    return dataclasses.replace(known, arch=arch, compute_units=units, chiplets=chiplets, memory_gib=memory)


@functools.cache
def profile_of(device: torch.device) -> Profile:
    return profile_from(torch.cuda.get_device_properties(device)) if device.type == "cuda" else INTERPRETER
