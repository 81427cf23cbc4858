"""The device that a command runs on. Imports only torch, so that Triton's mode can still be set."""

import importlib.util
import platform

import torch


def this_device() -> torch.device:
    if importlib.util.find_spec("habana_frameworks"):
        import habana_frameworks.torch  # noqa: F401

        if torch.hpu.is_available():  # type: ignore[attr-defined]
            return torch.device("hpu")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    return getattr(torch, device.type).get_device_name()
