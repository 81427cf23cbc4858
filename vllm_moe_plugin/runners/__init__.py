"""One class for each platform, holding all that is particular to it. None imports vLLM."""

import re

import torch

from .. import settings
from ..ops.backends.base import AnyProfile
from ..ops.backends.triton.cards import CARDS, Card
from ..ops.checks import check_choice
from ..plan.platform import Platform, VllmPlatform
from .gaudi import Gaudi
from .host import Host
from .rocm import Rocm

PLATFORMS: tuple[type[Platform], ...] = (Rocm, Gaudi, Host)


def platform_class_for(vllm_platform: VllmPlatform) -> type[Platform] | None:
    """Return our class for vLLM's current platform, if it is one that the plugin is made for."""
    return next((kind for kind in PLATFORMS if kind.stands_for(vllm_platform)), None)


def is_active_by_default(vllm_platform: VllmPlatform) -> bool:
    """Whether the plugin acts here without `--plugins moe`."""
    wanted = platform_class_for(vllm_platform) is not None or settings.offloads()
    return settings.is_forced() or (settings.backend() == "auto" and wanted)


def platform_on(device: torch.device, backend: str = "auto", eager: bool = False) -> Platform:
    """Return the device's platform. Naming the `hpu` back end asks for Gaudi, wherever the tensors are."""
    kind = Gaudi if "hpu" in (device.type, backend) else Rocm
    return _platform(kind.describe(device, eager), device)


def platform_named(name: str) -> Platform:
    """Return the platform of a named device, for planning alone: the device need not be here."""
    profiles = {each: profile for kind in PLATFORMS for each, profile in kind.profiles.items()}
    profiles |= {each: card.profile for each, card in CARDS.items()}
    name = {_plain_name(each): each for each in profiles}.get(_plain_name(name), name)
    is_amd_target = re.fullmatch(r"gfx(9|1\d)\d[\da-f]", name)
    if name not in profiles and is_amd_target:  # --memory must give its size
        profiles[name] = Card(name, memory_gib=0, compute_units=32).profile
    check_choice("--device", name, profiles)
    return _platform(profiles[name], torch.device("meta"))


def _plain_name(name: str) -> str:
    """Drop letter case, spacing and brand, so that a name as a driver gives it matches too."""
    brands = r"^(amd|intel|nvidia|instinct|radeon|tesla|rx|ai|pro)*"
    return re.sub(brands, "", re.sub(r"[\W_]", "", name.lower()))


def _platform(profile: AnyProfile, device: torch.device) -> Platform:
    return next(kind for kind in PLATFORMS if kind.drives(profile))(profile, device)
