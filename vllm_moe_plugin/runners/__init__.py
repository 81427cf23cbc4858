"""One class for each platform, holding all that is particular to it. None imports vLLM."""

import re
from typing import Any

import torch

from .. import settings
from ..ops.backends.base import AnyProfile
from ..ops.backends.triton.cards import CARDS, Card
from ..ops.checks import check_choice
from ..plan.platform import Platform
from .gaudi import Gaudi
from .host import Host
from .rocm import Rocm

PLATFORMS: tuple[type[Platform], ...] = (Rocm, Gaudi, Host)


def at_home(vllm_platform: Any) -> type[Platform] | None:
    """Our class for vLLM's current platform, if the plugin acts there unasked."""
    return next((kind for kind in PLATFORMS if kind.is_home(vllm_platform)), None)


def acts_unasked(vllm_platform: Any) -> bool:
    wanted = at_home(vllm_platform) is not None or settings.offloads()
    return settings.is_forced() or (settings.backend() == "auto" and wanted)


def platform_on(device: torch.device, backend: str = "auto", eager: bool = False) -> Platform:
    """Naming the `hpu` back end asks for Gaudi, wherever the tensors are."""
    kind = Gaudi if "hpu" in (device.type, backend) else Rocm
    return _platform(kind.describe(device, eager), device)


def platform_named(name: str) -> Platform:
    """For planning alone: the device need not be here."""
    profiles = {each: profile for kind in PLATFORMS for each, profile in kind.profiles.items()}
    profiles |= {each: card.profile for each, card in CARDS.items()}
    name = {_plain_name(each): each for each in profiles}.get(_plain_name(name), name)
    if name not in profiles and re.fullmatch(
        r"gfx(9|1\d)\d[\da-f]", name
    ):  # its memory is for --memory to give
        profiles[name] = Card(name, memory_gib=0, compute_units=32).profile
    check_choice("--device", name, profiles)
    return _platform(profiles[name], torch.device("meta"))


def _plain_name(name: str) -> str:
    """Without letter case, spacing or brand, so that a name as a driver gives it matches too."""
    brands = r"^(amd|intel|nvidia|instinct|radeon|tesla|rx|ai|pro)*"
    return re.sub(brands, "", re.sub(r"[\W_]", "", name.lower()))


def _platform(profile: AnyProfile, device: torch.device) -> Platform:
    return next(kind for kind in PLATFORMS if kind.drives(profile))(profile, device)
