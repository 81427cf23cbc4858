"""The plugin's environment variables."""

import itertools
import logging
import os
import sys

BACKEND = "VLLM_MOE_PLUGIN_BACKEND"
HOST = "VLLM_MOE_PLUGIN_HOST"
CACHE = "VLLM_MOE_PLUGIN_CACHE"
RESIDENT = "VLLM_MOE_PLUGIN_RESIDENT"
MISSES = "VLLM_MOE_PLUGIN_MISSES"
REENCODE = "VLLM_MOE_PLUGIN_REENCODE"
ASKED = "MOE_PLUGIN_WAS_ASKED_FOR"
CHOICES = {
    BACKEND: ("auto", "triton", "hpu", "torch", "cpu", "off"),
    HOST: ("0", "1"),
    MISSES: ("copy", "cpu"),
    REENCODE: ("off", "fp8"),
}

HOST_ENVIRONMENT = {
    "TRITON_INTERPRET": "1",  # vLLM's model runner does its bookkeeping in Triton kernels
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton enabled although no driver is active
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_MLA_DISABLE": "1",
}

# A child of vLLM's logger, so that it shares that format and level.
logger = logging.getLogger("vllm.moe_plugin")


class PluginError(RuntimeError):
    """Start-up cannot go on as it was asked to."""


def _read(name: str) -> str:
    value = os.environ.get(name) or CHOICES[name][0]
    if value not in CHOICES[name]:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(CHOICES[name])}")
    return value


def backend() -> str:
    return _read(BACKEND)


def host() -> bool:
    return _read(HOST) == "1"


def misses() -> str:
    return _read(MISSES)


def reencodes() -> bool:
    return _read(REENCODE) == "fp8"


def takes_weights() -> bool:
    """Say whether the plugin takes a layer's weights even from a kernel of the platform's own."""
    return is_forced() or reencodes()


def resident() -> float | str:
    """Return the share of the experts that the card holds, or "auto"."""
    text = os.environ.get(RESIDENT, "").strip().lower() or "1"
    if text == "auto":
        return text
    share = parse_share(text)
    if share is None:
        raise ValueError(
            f"{RESIDENT} is {text!r}; use auto, or a share above 0 and up to 1, such as 0.5 or 50%"
        )
    if share == 1 and misses() == "cpu":
        raise ValueError(f"{MISSES} is cpu, but nothing is offloaded; set {RESIDENT}=auto, or unset it")
    return share


def parse_share(text: str) -> float | None:
    """Read a share such as 0.5 or 50%. Return None unless it is above 0 and up to 1."""
    try:
        share = float(text.removesuffix("%"))
    except ValueError:
        return None
    if text.endswith("%"):
        share /= 100
    return share if 0 < share <= 1 else None


def offloads() -> bool:
    return resident() != 1


def prepare_host_environment() -> None:
    os.environ.update(HOST_ENVIRONMENT)
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")


def is_forced() -> bool:
    return backend() not in ("auto", "off")


def is_asked_for() -> bool:
    """Say whether a setting or the flag asks for the plugin.

    vLLM has yet to parse the flag when it loads us, so this reads the command line itself.
    """
    words = [word for argument in sys.argv for word in argument.split("=", 1)]
    if ("--plugins", "moe") in itertools.pairwise(words):
        os.environ[ASKED] = "1"  # for the engine's own processes
    return is_forced() or offloads() or host() or ASKED in os.environ


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on, in text that comes from a file."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def is_flagged(additional_config: object) -> bool:
    """Say whether `--plugins moe` was given. It travels to the workers in vLLM's `additional_config`."""
    return isinstance(additional_config, dict) and "moe" in additional_config.get("plugins", ())
