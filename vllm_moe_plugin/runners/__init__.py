"""One class for each platform, holding all that is particular to it. None imports vLLM."""

import re
from typing import Any

import torch

from .. import settings
from ..ops.backends.base import Device
from ..ops.backends.triton.cards import CARDS
from ..ops.checks import check_choice
from .base import Runner
from .gaudi import GaudiRunner
from .host import HostRunner
from .rocm import RocmRunner

RUNNERS: tuple[type[Runner], ...] = (RocmRunner, GaudiRunner, HostRunner)
DEVICES = {name: device for runner in RUNNERS for name, device in runner.devices.items()}


def at_home(platform: Any) -> type[Runner] | None:
    """The runner of vLLM's current platform, if the plugin acts there unasked."""
    return next((runner for runner in RUNNERS if runner.is_home(platform)), None)


def acts_unasked(platform: Any) -> bool:
    wanted = at_home(platform) is not None or settings.offloads()
    return settings.is_forced() or (settings.backend() == "auto" and wanted)


def runner_on(place: torch.device, backend: str = "auto", eager: bool = False) -> Runner:
    """Naming the `hpu` back end asks for Gaudi's runner, wherever the tensors are."""
    kind = GaudiRunner if "hpu" in (place.type, backend) else RocmRunner
    return _runner(kind.describe(place, eager), place)


def runner_named(name: str) -> Runner:
    """For planning alone: the device need not be here."""
    devices = {**DEVICES, **{each: card.profile for each, card in CARDS.items()}}
    name = {_plain_name(each): each for each in devices}.get(_plain_name(name), name)
    check_choice("--device", name, devices)
    return _runner(devices[name], torch.device("meta"))


def _plain_name(name: str) -> str:
    """Without letter case, spacing or brand, so that a name as a driver gives it matches too."""
    brands = r"^(amd|intel|nvidia|instinct|radeon|tesla|rx|ai|pro)*"
    return re.sub(brands, "", re.sub(r"[\W_]", "", name.lower()))


def _runner(device: Device, place: torch.device) -> Runner:
    return next(runner for runner in RUNNERS if runner.drives(device))(device, place)
