"""The device that is asked about, and the serving options that suit it."""

import argparse
import math
from typing import NamedTuple

import torch

from ...ops.backends.triton.cards import Profile
from ...plan.memory import GIB, less_the_reserve
from ...plan.platform import Platform
from ...runners import platform_named, platform_on
from ..machine import this_device
from ..question import ServingOptions

DESKTOP_BYTES = 3 * GIB // 2  # of the card's memory, for the screen and a browser
DESKTOP_SEQUENCES = 4  # one user's; vLLM's default is for hundreds


class AskedCard(NamedTuple):
    """This is the device that the user asks about."""

    name: str  # as the user knows it
    platform: Platform
    memory: int  # in bytes; 0 if it is not known

    @property
    def shares_memory(self) -> bool:
        profile = self.platform.profile
        return isinstance(profile, Profile) and profile.shares_memory

    @property
    def is_in_a_desktop(self) -> bool:
        """Say whether it is likely to serve one person, who works at the same machine. A CPU is."""
        profile = self.platform.profile
        return isinstance(profile, Profile) and (profile.family == "rdna" or profile.interpreted)

    @property
    def usable_share(self) -> float | None:
        """Return the share of its memory that leaves room for the machine, or None for vLLM's choice."""
        if not self.memory or self.platform.profile.name == "cpu":
            return None
        if self.shares_memory:
            usable = less_the_reserve(self.memory)
        elif self.is_in_a_desktop:
            usable = max(self.memory - DESKTOP_BYTES, self.memory / 2)
        else:
            return None
        return math.floor(100 * usable / self.memory) / 100


def card_of(options: argparse.Namespace) -> AskedCard:
    """Return the card that `--device` names, or else this machine's."""
    given_memory = (options.memory or 0) * GIB
    if options.device:
        platform = platform_named(options.device)
        return AskedCard(options.device, platform, given_memory or platform.card_bytes)
    device = this_device()
    platform = platform_on(device)
    memory = platform.card_bytes
    if device.type == "cuda":  # the profile's is rounded up, and is 0 where the memory is shared
        memory = torch.cuda.get_device_properties(device).total_memory
    return AskedCard(platform.profile.name, platform, given_memory or memory)


def serving_on(card: AskedCard, options: argparse.Namespace) -> ServingOptions:
    """Return the user's serving options, with defaults for a desktop in place of vLLM's."""
    serving = ServingOptions(**{name: getattr(options, name) for name in ServingOptions._fields})
    sequences = DESKTOP_SEQUENCES if card.is_in_a_desktop else None
    return serving._replace(
        max_num_seqs=serving.max_num_seqs or sequences,
        gpu_memory_utilization=serving.gpu_memory_utilization or card.usable_share,
    )
