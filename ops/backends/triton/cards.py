"""The table of cards. Serving knows a card by its architecture and properties, and never by its name."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...formats.fp8 import FN, FNUZ

KIB = 1024


@dataclass(frozen=True)
class Profile:
    """A profile holds what the kernels and the choice of tiles need to know about a card."""

    arch: str
    family: str  # cdna, rdna, nvidia, unknown or interpreter
    wave: int
    shared_bytes: int  # for one workgroup
    fp8: torch.dtype | None = None  # the encoding that its matrix instructions take
    native_fp4: bool = False  # whether it converts FP4 in hardware
    # Whether a pipelined load goes to shared memory without passing a register.
    direct_to_shared: bool = False
    compute_units: int = 1
    chiplets: int = 1  # dies that each have their own L2
    memory_gib: int = 0  # tells cards of one architecture apart; 0 where it is shared with the CPU

    @property
    def interpreted(self) -> bool:
        return self.family == "interpreter"

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def shares_memory(self) -> bool:
        """Say whether the GPU and the CPU have one memory between them."""
        is_mi300a = self.arch == "gfx942" and self.compute_units == CARDS["MI300A"].compute_units
        return is_mi300a or self.arch.startswith(("gfx1103", "gfx115"))

    @property
    def takes_kpack(self) -> bool:
        return self.arch in ("gfx90a", "gfx942")

    @property
    def await_stores(self) -> str:
        """Return the instruction by which a wave waits for its stores to arrive, on an AMD card."""
        if not self.is_amd:
            return ""
        if self.arch.startswith("gfx9"):
            return "s_waitcnt vmcnt(0)"
        if self.arch.startswith(("gfx10", "gfx11")):
            return "s_waitcnt_vscnt null, 0"
        return "s_wait_storecnt 0"

    @property
    def name(self) -> str:
        return "cpu" if self.interpreted else self.arch

    @property
    def fp8_max(self) -> float:
        return torch.finfo(self.fp8 or FN).max

    @property
    def key(self) -> str:
        return f"{self.arch}-{self.compute_units}cu-{self.memory_gib}g"


class Card(NamedTuple):
    """This holds the published figures of a card that users can name."""

    arch: str
    memory_gib: int  # of one device as torch sees it
    compute_units: int
    chiplets: int = 1
    # Boost clock and memory bandwidth, for the card that stands for its architecture in `audit`.
    ghz: float = 0.0
    terabytes_per_second: float = 0.0

    @property
    def profile(self) -> Profile:
        sizes = dict(memory_gib=self.memory_gib, compute_units=self.compute_units, chiplets=self.chiplets)
        return dataclasses.replace(_architecture(self.arch), arch=self.arch, **sizes)  # type: ignore[arg-type]


# By how their names start.
ARCHITECTURES = (
    Profile("gfx90a", "cdna", 64, 64 * KIB),
    Profile("gfx942", "cdna", 64, 64 * KIB, FNUZ),
    Profile("gfx950", "cdna", 64, 160 * KIB, FN, native_fp4=True, direct_to_shared=True),
    Profile("gfx110", "rdna", 32, 64 * KIB),
    Profile("gfx115", "rdna", 32, 64 * KIB),
    Profile("gfx120", "rdna", 32, 64 * KIB, FN),
    Profile("sm_75", "nvidia", 32, 64 * KIB, direct_to_shared=True),
    Profile("sm_90", "nvidia", 32, 227 * KIB, FN, direct_to_shared=True),
)
UNKNOWN = Profile("", "unknown", 32, 48 * KIB, direct_to_shared=True)
INTERPRETER = Profile("interpreter", "interpreter", 32, 1 << 40)

# The first card of an architecture stands for it.
CARDS = {
    "MI250X": Card("gfx90a", 64, 110, ghz=1.7, terabytes_per_second=1.6),
    "MI250": Card("gfx90a", 64, 104),
    "MI210": Card("gfx90a", 64, 104),
    "MI300X": Card("gfx942", 192, 304, 8, ghz=2.1, terabytes_per_second=5.3),
    "MI300A": Card("gfx942", 128, 228, 6),
    "MI308X": Card("gfx942", 192, 80, 4),
    "MI325X": Card("gfx942", 256, 304, 8),
    "MI355X": Card("gfx950", 288, 256, 8, ghz=2.4, terabytes_per_second=8.0),
    "MI350X": Card("gfx950", 288, 256, 8),
    "RX 7900 XTX": Card("gfx1100", 24, 96, ghz=2.5, terabytes_per_second=0.96),
    "RX 7900 XT": Card("gfx1100", 20, 84),
    "RX 7900 GRE": Card("gfx1100", 16, 80),
    "W7900": Card("gfx1100", 48, 96),
    "W7800": Card("gfx1100", 32, 70),
    "RX 7800 XT": Card("gfx1101", 16, 60),
    "RX 7700 XT": Card("gfx1101", 12, 54),
    "W7700": Card("gfx1101", 16, 48),
    "V710": Card("gfx1101", 28, 54),
    "RX 7600 XT": Card("gfx1102", 16, 32),
    "RX 7600": Card("gfx1102", 8, 32),
    "780M": Card("gfx1103", 0, 12),
    "890M": Card("gfx1150", 0, 16),
    "Strix Point": Card("gfx1150", 0, 16),
    "Strix Halo": Card("gfx1151", 0, 40, ghz=2.9, terabytes_per_second=0.256),
    "8060S": Card("gfx1151", 0, 40),
    "8050S": Card("gfx1151", 0, 32),
    "860M": Card("gfx1152", 0, 8),
    "R9700": Card("gfx1201", 32, 64, ghz=2.9, terabytes_per_second=0.64),
    "RX 9070 XT": Card("gfx1201", 16, 64),
    "RX 9070": Card("gfx1201", 16, 56),
    "RX 9070 GRE": Card("gfx1201", 12, 48),
    "RX 9060 XT": Card("gfx1200", 16, 32),
    "RX 9060": Card("gfx1200", 8, 28),
    "T4": Card("sm_75", 16, 40),
    "H100": Card("sm_90", 80, 132),
    "H200": Card("sm_90", 140, 132),
}


def _architecture(arch: str) -> Profile:
    return next((each for each in ARCHITECTURES if arch.startswith(each.arch)), UNKNOWN)


def card_for(arch: str) -> Card:
    """Return the card that stands for an architecture."""
    return next(card for card in CARDS.values() if card.arch == arch)


PROFILES = {card.arch: card_for(card.arch).profile for card in CARDS.values()}
# Those that `audit` compiles for, unless it is given others.
AMD_TARGETS = tuple(arch for arch in PROFILES if card_for(arch).ghz)


def profile_from(properties: Any) -> Profile:
    """Make a profile for the card that `torch.cuda.get_device_properties` describes."""
    arch = getattr(properties, "gcnArchName", "").partition(":")[0]
    if not arch.startswith("gfx"):
        arch = f"sm_{properties.major}{properties.minor}"
    # HIP counts an RDNA card's compute units in pairs.
    paired = arch.startswith(("gfx10", "gfx11", "gfx120"))
    units = properties.multi_processor_count * (2 if paired else 1)
    # A partitioned Instinct card shows only some of its chiplets.
    whole = PROFILES.get(arch, UNKNOWN)
    chiplets = 1
    if whole.chiplets > 1:
        chiplets = max(1, round(whole.chiplets * units / whole.compute_units))
    memory = 0
    if not properties.is_integrated:  # in GiB, rounded up to a multiple of 4
        memory = 4 * math.ceil(properties.total_memory / (4 << 30))
    return dataclasses.replace(Card(arch, memory, units, chiplets).profile, wave=properties.warp_size)


@functools.cache
def profile_of(device: torch.device) -> Profile:
    return profile_from(torch.cuda.get_device_properties(device)) if device.type == "cuda" else INTERPRETER
