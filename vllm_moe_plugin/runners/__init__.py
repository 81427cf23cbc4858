"""One class for each platform, holding all that is particular to it. None imports vLLM."""

import dataclasses
from typing import Any

import torch

from .. import settings
from ..ops.backends.base import Device
from ..ops.checks import check_choice
from .base import Runner
from .gaudi import GaudiRunner
from .host import HostRunner
from .products import PRODUCTS, plain_name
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
    known = {plain_name(each): each for each in (*DEVICES, *PRODUCTS)}
    check_choice("--device", name := known.get(plain_name(name), name), (*DEVICES, *PRODUCTS))
    if name in DEVICES:
        return _runner(DEVICES[name], torch.device("meta"))
    sizes = PRODUCTS[name]._asdict()
    return _runner(dataclasses.replace(DEVICES[sizes.pop("target")], **sizes), torch.device("meta"))


def _runner(device: Device, place: torch.device) -> Runner:
    return next(runner for runner in RUNNERS if runner.drives(device))(device, place)
