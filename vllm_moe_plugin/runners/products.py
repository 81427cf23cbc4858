"""Cards by the names on their boxes."""

import re
from typing import NamedTuple


class Product(NamedTuple):
    target: str
    memory_gib: int  # of one device as torch sees it; 0 where it is shared with the CPU
    compute_units: int = 0
    chiplets: int = 1


PRODUCTS = {
    "MI210": Product("gfx90a", 64, 104),
    "MI250": Product("gfx90a", 64, 104),
    "MI250X": Product("gfx90a", 64, 110),
    "MI300A": Product("gfx942", 128, 228, 6),
    "MI300X": Product("gfx942", 192, 304, 8),
    "MI325X": Product("gfx942", 256, 304, 8),
    "MI350X": Product("gfx950", 288, 256, 8),
    "MI355X": Product("gfx950", 288, 256, 8),
    "RX 7900 XTX": Product("gfx1100", 24, 96),
    "RX 7900 XT": Product("gfx1100", 20, 84),
    "RX 7900 GRE": Product("gfx1100", 16, 80),
    "W7900": Product("gfx1100", 48, 96),
    "W7800": Product("gfx1100", 32, 70),
    "Strix Halo": Product("gfx1151", 0, 40),
    "8060S": Product("gfx1151", 0, 40),
    "RX 9070 XT": Product("gfx1201", 16, 64),
    "RX 9070": Product("gfx1201", 16, 56),
    "R9700": Product("gfx1201", 32, 64),
    "T4": Product("sm_75", 16, 40),
    "H100": Product("sm_90", 80, 132),
    "H200": Product("sm_90", 140, 132),
}


def plain_name(name: str) -> str:
    """Without letter case, spacing or brand, so that a name as a driver gives it matches too."""
    return re.sub(
        r"^(amd|intel|nvidia|instinct|radeon|tesla|rx|ai|pro)*", "", re.sub(r"[\W_]", "", name.lower())
    )
